"""Functions that the tests of KV layouts run inside a host, as those of calls.py are."""


def layout_of(host, name):
    return host.engines[name].core.vllm_config.cache_config.kv_cache_layout


def pieces_read(host):
    """By NIXL's count, how many the host's READs of KV have had since the last of these calls."""
    if not hasattr(host, "pieces"):
        from vllm.distributed.nixl_utils import NixlWrapper

        host.pieces, ask = [], NixlWrapper.get_xfer_telemetry

        def counting(agent, handle):
            host.pieces.append((telemetry := ask(agent, handle)).descCount)
            return telemetry

        NixlWrapper.get_xfer_telemetry = counting
    count, host.pieces[:] = sum(host.pieces), []
    return count


def scatter(host, name):
    """No free block then follows its neighbour."""
    queue = host.engines[name].core.scheduler.kv_cache_manager.block_pool.free_block_queue
    blocks = sorted(queue.popleft_n(queue.num_free_blocks), key=lambda block: block.block_id)
    queue.append_n(blocks[::2] + blocks[1::2])


def split_blocks(host, tokens):
    """As FlashInfer does with blocks that are larger than its kernel's."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [tokens])


def pretend_a_device(host):
    """So that `kv_buffer_device: cpu` means host buffers. The cache itself stays in host memory."""
    from vllm.distributed.kv_transfer.kv_connector import utils
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_scheduler, base_worker
    from vllm.platforms import current_platform

    from kvlink_connector.seam import layout

    class Device:
        device_type = "cuda"

        def insert_blocks_to_device(self, source, target, source_blocks, target_blocks):
            for engine in host.engines.values():  # A copy follows the steps in the stream.
                engine.core.model_executor.ranks[0].runner.synchronize()
            target[target_blocks] = source[source_blocks]

        swap_out_blocks_to_host = insert_blocks_to_device

        def __getattr__(self, name):
            return getattr(current_platform, name)

    for module in base_scheduler, base_worker, layout, utils:
        module.current_platform = Device()
