"""What `kvlink run` does: it adds KVLink to vLLM's command line, and is the engine's parent."""
