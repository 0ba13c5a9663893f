"""A KV cache with as many descriptors as Llama 3 8B has on an 80 GB GPU, but small ones."""

import json

from rig import model

LAYERS = 32
BLOCK_TOKENS = 16
BLOCKS = 28_000
HEAD_SIZE = 8
BLOCK_BYTES = BLOCK_TOKENS * HEAD_SIZE * 2 * 2  # In one layer: one head, K and V, bfloat16.
SHORT = 512
MAX_TOKENS = 40_960

# NIXL merges descriptors that follow each other on both sides, as in a cache that is still fresh.
IN_ORDER, SCATTERED = "in order", "scattered"
LAYOUTS = IN_ORDER, SCATTERED


def write_config(folder):
    folder.mkdir()
    path = model.write_config(folder) / "config.json"
    shape = {
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": MAX_TOKENS,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": 1,
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | shape))
    return folder
