"""A KV cache with the blocks of one rank of Llama 3 8B at TP 8: 8 kB in each of 32 layers."""

from rig import model

LAYERS = 32
BLOCK_TOKENS = 16
BLOCKS = 28_000
HEAD_SIZE = 128
BLOCK_BYTES = BLOCK_TOKENS * HEAD_SIZE * 2 * 2  # In one layer: one head, K and V, bfloat16.
SHORT = 512
MAX_TOKENS = 40_960

# NIXL merges descriptors that follow each other on both sides, as in a cache that is still fresh.
IN_ORDER, SCATTERED = "in order", "scattered"
LAYOUTS = IN_ORDER, SCATTERED


def write_config(folder):
    folder.mkdir()
    shape = model.Shape(LAYERS, kv_heads=1, head_size=HEAD_SIZE, positions=MAX_TOKENS)
    return model.write_config(folder, shape)
