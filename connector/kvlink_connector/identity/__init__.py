"""What decides KV besides the tokens: weights, adapters and media."""
