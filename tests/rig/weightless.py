"""An engine with no model: vLLM's real EngineCore, scheduler, KV caches, connector and NIXL.

In place of a forward pass, each rank writes bytes that follow from the tokens, and compares every
cached byte of the request with what it should be. All ranks live in the caller's process, and
messages between them and the scheduler are pickled, as under a real executor.

This module is imported only in a host process (see host.py), never by pytest.
"""

import copy
import inspect
import pickle
import time
import zlib
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from rig import model
from rig.waiting import wait_for

KV_BYTES = 32 << 20


def build_config(model_dir, transfer=None, tp=1, **options):
    arguments = {
        "model": str(model_dir),
        "async_scheduling": False,
        "block_size": 32,
        "enforce_eager": True,
        "kv_transfer_config": transfer and KVTransferConfig(**transfer),
        "max_model_len": 2048,
        "skip_tokenizer_init": True,
        "tensor_parallel_size": tp,
    }
    # 0.35 insists on a Triton for the CPU, which only a forward pass needs.
    with patch("vllm.triton_utils.HAS_TRITON", True):
        return EngineArgs(**arguments | options).create_engine_config()


def across_processes(message):
    return pickle.loads(pickle.dumps(message))


class Rank(WorkerBase):
    def __init__(self, config, rank, socket, gate):
        self.vllm_config = config = copy.deepcopy(config)
        self.rank, self.gate = rank, gate
        self.size = config.parallel_config.tensor_parallel_size
        if socket:
            config.kv_transfer_config.kv_connector_extra_config["kvlink_socket"] = socket
        kv_heads = max(1, model.KV_HEADS // self.size)
        self.heads = torch.arange(kv_heads) + rank * model.KV_HEADS // self.size
        with self.in_place(), set_default_torch_dtype(config.model_config.dtype):
            for layer in range(model.LAYERS):
                Attention(
                    model.HEADS // self.size,
                    model.HEAD_SIZE,
                    scale=1.0,
                    num_kv_heads=kv_heads,
                    cache_config=config.cache_config,
                    prefix=f"model.layers.{layer}.self_attn.attn",
                )

    @contextmanager
    def in_place(self):
        """Makes this rank the process's own, for code that asks vLLM's globals."""
        tp = SimpleNamespace(rank_in_group=self.rank, world_size=self.size)
        pp = SimpleNamespace(rank_in_group=0, world_size=1)
        with (
            patch.multiple(parallel_state, _TP=tp, _PP=pp),
            set_current_vllm_config(self.vllm_config),
        ):
            yield

    def get_kv_cache_spec(self):  # Until 0.35.
        return attn_utils.get_kv_cache_spec(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return KV_BYTES

    def initialize_from_config(self, kv_cache_configs):
        config, kv_cache_config = self.vllm_config, kv_cache_configs[self.rank]
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_cache_config
        )
        if self.gate:
            wait_for(Path(self.gate).exists)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        self.connector.register_kv_caches(self.caches)

    def notify_kv_cache_ready(self):
        pass

    def get_kv_connector_handshake_metadata(self):
        return {(0, self.rank): across_processes(self.connector.get_handshake_metadata())}

    def step(self, scheduler_output, work):
        connector = self.connector
        connector.bind_connector_metadata(across_processes(scheduler_output.kv_connector_metadata))
        connector.start_load_kv(None)
        for job in work:
            self.forward(*job)
        connector.wait_for_save()
        results = connector.get_transfer_results(scheduler_output.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return across_processes(output)

    def forward(self, tokens, cached, blocks, result):
        running, prefix_hashes = 0, []
        for token in tokens:
            running = zlib.crc32(token.to_bytes(4), running)
            prefix_hashes.append(running)
        for layer, cache in enumerate(self.caches.values()):
            _, _, block_size, width = cache.shape  # Blocks, heads, tokens, K and V.
            positions = torch.arange(len(tokens))
            block, offset = torch.tensor(blocks)[positions // block_size], positions % block_size
            cells = (layer * model.KV_HEADS + self.heads[:, None]) * width + torch.arange(width)
            right = (torch.tensor(prefix_hashes)[:, None, None] * (cells + 1) % 32749).short()
            values = cache.view(torch.int16)
            found = values[block[:cached], :, offset[:cached]]
            result["compared_bytes"] += 2 * found.numel()
            result["wrong_bytes"] += 2 * int((found != right[:cached]).sum())
            values[block[cached:], :, offset[cached:]] = right[cached:]

    def shutdown(self):
        if connector := getattr(self, "connector", None):
            connector.shutdown()


class InProcessExecutor(Executor):
    def __init__(self, config, engine, sockets, gate):
        self.engine = engine
        size = config.parallel_config.tensor_parallel_size
        self.ranks = [Rank(config, r, sockets and sockets[r], gate) for r in range(size)]
        super().__init__(config)

    def _init_executor(self):
        pass

    def check_health(self):
        pass

    def compile_or_warm_up_model(self):
        return []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        answers = []
        for rank in self.ranks:
            with rank.in_place():
                answers.append(getattr(rank, method)(*args, **kwargs or {}))
        return answers

    def execute_model(self, scheduler_output, non_block=False):
        scheduler, work, sampled = self.engine.core.scheduler, [], []
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request, result = scheduler.requests[request_id], self.engine.results[request_id]
            end = request.num_computed_tokens
            (blocks,) = scheduler.kv_cache_manager.get_block_ids(request_id)
            work.append((request.all_token_ids[:end], end - count, blocks, result))
            result["computed_tokens"] += count
            sampled.append([1000] if end >= request.num_tokens else [])
        request_ids = list(scheduler_output.num_scheduled_tokens)
        fields = {"req_ids": request_ids, "sampled_token_ids": sampled}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:  # Until 0.35.
            fields["req_id_to_index"] = {id_: index for index, id_ in enumerate(request_ids)}
        outputs = [
            ModelRunnerOutput(**fields, kv_connector_output=rank.step(scheduler_output, work))
            for rank in self.ranks
        ]
        future = Future()
        future.set_result(self.kv_output_aggregator.aggregate(outputs))
        return future

    def shutdown(self):
        for rank in self.ranks:
            rank.shutdown()


class Engine:
    def __init__(self, model_dir, transfer, rank_sockets=None, gate=None, **options):
        """`gate` is a file that the ranks wait for, between building the agent and publishing."""
        self.results = {}
        self.paused = False
        config = build_config(model_dir, transfer, **options)
        self.core = EngineCore(
            config, lambda config: InProcessExecutor(config, self, rank_sockets, gate), False
        )

    @property
    def busy(self):
        return not self.paused and self.core.scheduler.has_requests()

    @property
    def workers(self):
        return [rank.connector.connector_worker for rank in self.core.model_executor.ranks]

    def step(self):
        outputs, _ = self.core.step()
        for batch in outputs.values():
            for output in batch.outputs:
                if output.finished:
                    self.results[output.request_id] |= {
                        "finish": str(output.finish_reason),
                        "params": output.kv_transfer_params,
                    }

    def submit(self, request_id, prompt, params, max_tokens=1, **fields):
        self.results[request_id] = {"computed_tokens": 0, "compared_bytes": 0, "wrong_bytes": 0}
        sampling = SamplingParams(
            max_tokens=max_tokens, temperature=0, extra_args={"kv_transfer_params": params}
        )
        request = EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=prompt,
            sampling_params=sampling,
            arrival_time=time.time(),
            **dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt"])
            | {"data_parallel_rank": None}
            | fields,
        )
        self.core.add_request(*self.core.preprocess_add_request(request))

    def abort(self, request_id):
        self.core.abort_requests([request_id])

    def result(self, request_id):
        return self.results[request_id] if "finish" in self.results[request_id] else None

    def pause(self, paused=True):
        self.paused = paused

    def used_blocks(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # One is the null block.

    def remote_agents(self):
        return sum(len(worker.nixl_wrapper.loaded) for worker in self.workers)

    def agent(self):
        """Rank 0's agent, as NIXL itself describes it."""
        agent = self.workers[0].nixl_wrapper
        threads = agent.get_backend_params("UCX").get("num_threads")
        return {"name": agent.name, "backends": list(agent.backends), "threads": threads}

    def hold_back(self, request_id):
        """Keeps one request in the queue while the engine steps, as a full KV cache would."""
        manager = self.core.scheduler.kv_cache_manager

        def allocate_slots(request, *arguments, **options):
            if request.request_id == request_id:
                return None
            return type(manager).allocate_slots(manager, request, *arguments, **options)

        manager.allocate_slots = allocate_slots
