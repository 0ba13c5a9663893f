"""A weightless engine that times itself. It is imported only in a host process.

It steps only inside a call, so that engines which would have machines of their own leave the
cores to the one that is being timed.
"""

import ctypes
import mmap
import random
import time
from unittest.mock import patch

import numpy as np
import numpy.ma  # Or the first read would import it.
import psutil
import torch
from vllm import envs
from vllm.distributed.nixl_utils import NixlWrapper
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from rig import model, rank, weightless
from rig.connector_config import PREFILL
from rig.waiting import DEADLINE
from versus import geometry

# No kernel runs, so the CPU backend's sizes need not hold.
CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [16])

SPARE = 128  # Blocks, for the requests that keep a decoder busy.
IDLE_SLEEP = 0.001  # vLLM's own loop sleeps this long after a step that ran no model.


def _memory():
    ctypes.CDLL(None).malloc_trim(0)  # Or what a load only borrowed would count.
    return psutil.Process().memory_info().rss


def _untouched(size, **_):
    """Zeros that take no memory until they are used."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)


def _allocate(*arguments, allocate=rank.allocate_kv_cache):
    with patch("torch.zeros", _untouched):
        return allocate(*arguments)


rank.allocate_kv_cache = _allocate


class Rank(weightless.Rank):
    """Marks one value in each block of each layer, which is cheap enough to check while timed."""

    def determine_available_memory(self):
        return geometry.BLOCKS * geometry.LAYERS * geometry.BLOCK_BYTES

    def initialize_from_config(self, kv_cache_configs):
        super().initialize_from_config(kv_cache_configs)
        first, second = self.values[:2]
        assert first[0].nbytes == geometry.BLOCK_BYTES
        strides = second.ctypes.data - first.ctypes.data, first.strides[0]
        shape = len(self.values), len(first)
        self.marks = np.lib.stride_tricks.as_strided(first, shape, strides)
        self.layer_numbers = np.arange(len(self.values), dtype=np.int16)[:, None]

    @staticmethod
    def inputs(request, count):
        return np.array(request.all_token_ids[: count : geometry.BLOCK_TOKENS]).astype(np.int16)

    def forward(self, tokens, cached, blocks, result):
        right, blocks = tokens + self.layer_numbers, blocks[: len(tokens)]
        whole = -(-cached // geometry.BLOCK_TOKENS)
        found = self.marks[:, blocks[:whole]]
        result["compared_bytes"] += found.nbytes
        result["wrong_bytes"] += 2 * int(np.count_nonzero(found != right[:, :whole]))
        self.marks[:, blocks[whole:]] = right[:, whole:]


class Engine(weightless.Engine):
    Rank = Rank

    def __init__(self, model_dir, transfer, room, **options):
        """Requests get the first `room` tokens of the cache. The rest counts as taken."""
        envs.disable_envs_cache()  # Or a host's stock engines would all want one port.
        kind = rank.KVConnectorFactory.get_connector_class(weightless.KVTransferConfig(**transfer))
        publish = kind.set_xfer_handshake_metadata_pp_aware

        def timed_publish(*arguments):
            memory, started = _memory(), time.monotonic()
            publish(*arguments)
            seconds = time.monotonic() - started
            self._publishing = seconds, _memory() - memory

        with patch.object(kind, publish.__name__, timed_publish):
            super().__init__(
                model_dir,
                transfer,
                block_size=geometry.BLOCK_TOKENS,
                max_model_len=geometry.MAX_TOKENS,
                max_num_batched_tokens=geometry.MAX_TOKENS,
                **options,
            )
        self.paused = True
        self._arrivals, self._loaded, self._random = [], {}, random.Random(transfer["engine_id"])
        self._scheduler = self.core.scheduler
        self._queue = self._scheduler.kv_cache_manager.block_pool.free_block_queue
        self._room = self._queue.popleft_n(self.free_blocks())[
            : room // geometry.BLOCK_TOKENS + SPARE
        ]
        self._queue.append_n(self._room)
        (self._rank,) = self.core.model_executor.ranks
        for values in self._rank.values:
            values[: len(self._room) + 1] = 0  # Page faults now, and not in the first read.
        self._watch_results()
        self._serve("warm-up", model.prompt(0, 32), None)

    def publishing(self):
        """The seconds and bytes of that part of the start in which KVLink waits for its links."""
        return self._publishing

    def offer(self, seed, tokens, layout):
        if self.free_blocks() == len(self._room):
            self._arrange(layout)
        return self._serve(f"prefill-{seed}", model.prompt(seed, tokens), PREFILL)["params"]

    def load(self, offers, layout, awaited=None):
        """Takes requests all at once, and returns when each arrived and was reported loaded.

        Only the last `awaited` are waited for. `settle` sees to the others.
        """
        self._arrange(layout)
        names = self._submit(offers)[-(awaited or 0) :]
        arrived = self._admit_all()
        self._step_until(lambda: all("finish" in self.results[name] for name in names))
        return [(arrived, self._checked(name)) for name in names]

    def pace(self, step_seconds, chunk=geometry.MAX_TOKENS):
        """A step also computes at most `chunk` tokens."""
        super().pace(step_seconds)
        self._scheduler.max_num_scheduled_tokens = chunk

    def decode_beside_queue(self, count, shared_tokens, params, steps, batch=8):
        """The mean step, while so many push requests wait for prefills that have not begun."""
        running = [f"busy-{number}" for number in range(batch)]
        for number, name in enumerate(running):
            self.submit(name, model.prompt(number, 4), None, geometry.MAX_TOKENS - 16)
        self._admit_all()
        self._step_until(lambda: len(self._scheduler.running) == batch)
        for request in self._scheduler.running:  # Or stock's queue would take their next blocks.
            self._scheduler.kv_cache_manager.allocate_slots(
                request, 1, num_lookahead_tokens=2 * steps, delay_cache_blocks=True
            )
        queued = [f"queued-{number}" for number in range(count)]
        if prefix := model.prompt("shared", shared_tokens):
            self._serve("prefix", prefix, None)
        for name in queued:
            ids = {"transfer_id": name, "remote_request_id": name}
            self.submit(name, prefix + model.prompt(name, 100), params | ids)
        self._admit_all()
        for _ in range(steps // 4):
            self.step()
        started = time.monotonic()
        for _ in range(steps):
            assert self.step()
        mean = (time.monotonic() - started) / steps
        assert not any("finish" in self.results[name] for name in (*running, *queued))
        return mean

    def load_while_decoding(self, offers, layout, batch=8):
        """Returns the longest KV wait, and the longest gap between the others' tokens meanwhile."""
        self._arrange(layout)
        running = [f"busy-{number}" for number in range(batch)]
        for number, name in enumerate(running):
            self.submit(name, model.prompt(number, 4), None, geometry.MAX_TOKENS - 16)
        self._admit_all()
        names = self._submit(offers)
        self.step()
        ends = [self._admit_all()]
        while not all(name in self._loaded for name in names):
            assert self.step()
            ends.append(time.monotonic())
            assert ends[-1] < ends[0] + DEADLINE
        for name in running:
            self.abort(name)
        self._step_until(lambda: all("finish" in self.results[name] for name in names))
        return max(map(self._checked, names)) - ends[0], max(np.diff(ends))

    def leg(self, name, seed, tokens, params, at=0.0):
        """A request that arrives at that time. Returns when it came and ended, and its params."""
        self._arrange(geometry.IN_ORDER)
        self.submit(name, model.prompt(seed, tokens), params)
        time.sleep(max(0, at - time.monotonic()))
        arrived = self._admit_all()
        self._step_until(lambda: "finish" in self.results[name])
        result = self.results[name] | {"blocks": tokens // geometry.BLOCK_TOKENS}
        if params["do_remote_prefill"]:
            self.results[name] = result
            self._checked(name)
        elif at:  # In push mode its next steps tell the decoder.
            self.settle()
        return (arrived, result["finished_at"]), result["params"]

    def settle(self):
        """Steps until every block is free, which on a prefiller shows that completions came."""
        self._step_until(lambda: not self.has_work)
        assert self.free_blocks() == len(self._room)
        self.results.clear()

    def idle_connector_seconds(self, steps):
        """What both halves of the connector take in a step with nothing to do, on average."""
        scheduler, worker = self._scheduler.connector, self._rank.connector
        scheduled = self._scheduler.schedule()
        nothing = self._rank.step(scheduled, [])()
        started = time.perf_counter()
        for _ in range(steps):
            worker.bind_connector_metadata(scheduler.build_connector_meta(scheduled))
            worker.start_load_kv(None)
            worker.wait_for_save()
            worker.get_transfer_results(scheduled.finished_req_ids)
            worker.get_block_ids_with_load_errors()
            worker.get_kv_connector_stats()
            worker.build_connector_worker_meta()
            worker.clear_connector_metadata()
            scheduler.update_connector_output(nothing)
        return (time.perf_counter() - started) / steps

    def decode_while_linking(self, count, offers=(), batch=8):
        """The time of each step from the first handshake's start until the last link has been used.

        A matrix product stands in for the GPU: it takes a while, and leaves the GIL free.
        """
        matrix, loads, steps = torch.rand(384, 384), [], []
        for number in range(batch):
            self.submit(f"busy-{number}", model.prompt(number, 16), None, geometry.MAX_TOKENS - 16)
        self._admit_all()
        names = self._submit(offers)

        def noting(agent, metadata, load=NixlWrapper.add_remote_agent):
            loads.append(time.monotonic())
            return load(agent, metadata)

        def linked():
            if names:
                return all(name in self._loaded for name in names)
            return len(loads) == count and self._links_ready() == count

        deadline = time.monotonic() + DEADLINE
        with patch.object(NixlWrapper, "add_remote_agent", noting):
            self._admit_all()
            while not linked():
                started = time.monotonic()
                assert started < deadline
                self.step()
                matrix @ matrix
                steps.append((started, time.monotonic()))
        return [ended - started for started, ended in steps if ended >= loads[0]]

    def admit(self, *arrival):
        self._arrivals.append(arrival)

    def _links_ready(self):
        from kvlink_connector.links.table import READY

        with self.workers[0]._links.table(wake=False) as table:
            return sum(report.state == READY for report in table.whole_state())

    def _submit(self, offers):
        for seed, tokens, params in offers:
            self.submit(f"load-{seed}", model.prompt(seed, tokens), params)
            self.results[f"load-{seed}"]["blocks"] = tokens // geometry.BLOCK_TOKENS
        return [f"load-{seed}" for seed, _, _ in offers]

    def _admit_all(self):
        arrived = time.monotonic()
        for arrival in self._arrivals:
            super().admit(*arrival)
        self._arrivals.clear()
        return arrived

    def _serve(self, name, prompt, params):
        self.submit(name, prompt, params)
        self._admit_all()
        self._step_until(lambda: "finish" in self.results[name])
        return self.results.pop(name)

    def _step_until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert time.monotonic() < deadline
            if not self.step():
                time.sleep(IDLE_SLEEP)

    def _watch_results(self):
        update = self._scheduler.update_from_output

        def watching(scheduled, output):
            for name in output.kv_connector_output.finished_recving or ():
                self._loaded[name] = time.monotonic()
            return update(scheduled, output)

        self._scheduler.update_from_output = watching

    def _arrange(self, layout):
        if layout is None:
            return
        blocks = sorted(self._queue.popleft_n(self.free_blocks()), key=lambda b: b.block_id)
        if layout == geometry.SCATTERED:
            self._random.shuffle(blocks)
        self._queue.append_n(blocks)

    def _checked(self, name):
        """When the load was reported done, once it is shown that every block of it moved."""
        result = self.results.pop(name)
        found = result["finish"], result["computed_tokens"], result["wrong_bytes"]
        assert found == ("length", 1, 0), result
        assert result["compared_bytes"] == 2 * geometry.LAYERS * result["blocks"], result
        return self._loaded.pop(name)
