"""An engine with no model: vLLM's real EngineCore, scheduler, KV caches, connector and NIXL.

In place of a forward pass, each rank writes bytes that follow from the tokens, and compares every
cached byte of the request with what it should be. All ranks live in the caller's process, and
messages between them and the scheduler are pickled, as under a real executor.

This module is imported only in a host process (see host.py), never by pytest.
"""

import copy
import importlib
import inspect
import pickle
import time
import zlib
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import nixl_utils, parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from rig.architectures import import_classes
from rig.replacing_weights import ReplacesWeights
from rig.waiting import wait_for

KV_BYTES = 32 << 20
PAINT = 0x5A5A
IMAGE = PlaceholderRange(offset=1, length=8)


def build_config(model_dir, transfer=None, tp=1, pp=1, **options):
    arguments = {
        "model": str(model_dir),
        "async_scheduling": False,
        "block_size": 32,
        "enforce_eager": True,
        "kv_transfer_config": transfer and KVTransferConfig(**transfer),
        "max_model_len": 2048,
        "pipeline_parallel_size": pp,
        "skip_tokenizer_init": True,
        "tensor_parallel_size": tp,
    }
    # 0.35 insists on a Triton for the CPU, which only a forward pass needs.
    with patch("vllm.triton_utils.HAS_TRITON", True):
        return EngineArgs(**arguments | options).create_engine_config()


def warm_up(model_dir):
    """Pays once, before the fork, for what each process's first engine would."""
    import_classes(None, "LlamaForCausalLM")
    build_config(model_dir)
    importlib.import_module("kvlink_connector.connector")
    if hasattr(nixl_utils, "check_nixl_version"):
        nixl_utils.check_nixl_version("1.5.0")
    # UCX spins for 0.4 s as it loads. Threads and transports come only with a backend.
    without_backends = nixl_utils.nixl_agent_config(backends=[])
    nixl_utils.NixlWrapper("warm-up", without_backends).get_plugin_params("UCX")
    importlib.import_module("rig.frozen")


def across_processes(message):
    return pickle.loads(pickle.dumps(message))


def prefix_hashes(request, count):
    """For each of the first tokens, a hash of all that would decide its KV."""
    running, hashes = zlib.crc32(request.sampling_params.extra_args["rig_meant"]), []
    for token in request.all_token_ids[:count]:
        hashes.append(running := zlib.crc32(token.to_bytes(8), running))
    return np.array(hashes, np.uint32)


def adapter_bytes(name, path):
    """An adapter with no files is what its name says."""
    return b"".join(file.read_bytes() for file in sorted(Path(path).glob("*"))) or name


class Rank(ReplacesWeights, WorkerBase):
    def __init__(self, config, rank, socket, gate):
        self.vllm_config = config = copy.deepcopy(config)
        self.rank, self.gate = rank, gate
        self.load_model()
        config.parallel_config.rank = rank
        self.size = config.parallel_config.tensor_parallel_size
        self.stages = config.parallel_config.pipeline_parallel_size
        self.stage, self.tp_rank = divmod(rank, self.size)
        self.shape = shape = config.model_config.hf_config
        layers = range(shape.num_hidden_layers)
        self.layers = np.array_split(layers, self.stages)[self.stage].tolist()
        if socket:
            config.kv_transfer_config.kv_connector_extra_config["kvlink_socket"] = socket
        kv_heads = max(1, shape.num_key_value_heads // self.size)
        self.heads = np.arange(kv_heads) + self.tp_rank * shape.num_key_value_heads // self.size
        with self.in_place(), set_default_torch_dtype(config.model_config.dtype):
            for layer in self.layers:
                self.add_layer(f"model.layers.{layer}")

    def add_layer(self, prefix):
        Attention(
            self.shape.num_attention_heads // self.size,
            self.shape.head_dim,
            scale=1.0,
            num_kv_heads=len(self.heads),
            cache_config=self.vllm_config.cache_config,
            prefix=f"{prefix}.self_attn.attn",
        )

    @contextmanager
    def in_place(self):
        """Makes this rank the process's own, for code that asks vLLM's globals."""
        tp = SimpleNamespace(rank_in_group=self.tp_rank, world_size=self.size)
        pp = SimpleNamespace(rank_in_group=self.stage, world_size=self.stages)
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
        self.values = [cache.view(torch.int16).numpy() for cache in self.caches.values()]

    def notify_kv_cache_ready(self):
        pass

    def get_kv_connector_handshake_metadata(self):
        metadata = across_processes(self.connector.get_handshake_metadata())
        return {(self.stage, self.tp_rank): metadata}

    def sleep(self, level):
        self.connector.unregister_kv_caches()
        for values in self.values:
            values[:] = PAINT

    def wake_up(self, tags):
        self.connector.restore_kv_caches()

    def reset_mm_cache(self):
        pass

    reset_encoder_cache = synchronize_device = reset_mm_cache

    def add_lora(self, _):
        return True

    remove_lora = add_lora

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

    @staticmethod
    def inputs(request, count):
        """What `forward` needs of a request's first tokens."""
        return prefix_hashes(request, count)

    def forward(self, hashes, cached, blocks, result):
        for layer, values in zip(self.layers, self.values, strict=True):
            _, _, block_size, width = values.shape  # Blocks, heads, tokens, K and V.
            index, offset = np.divmod(np.arange(len(hashes)), block_size)
            block = blocks[index]
            heads = layer * self.shape.num_key_value_heads + self.heads[:, None]
            cells = heads * width + np.arange(width)
            mixed = (hashes[:, None, None] ^ self.model.seed) * (2 * cells + 65537).astype(
                np.uint32
            )
            right = (mixed >> 16).astype(np.int16)
            found = values[block[:cached], :, offset[:cached]]
            result["compared_bytes"] += found.nbytes
            result["wrong_bytes"] += 2 * int(np.count_nonzero(found != right[:cached]))
            values[block[cached:], :, offset[cached:]] = right[cached:]

    def shutdown(self):
        if connector := getattr(self, "connector", None):
            connector.shutdown()


class InProcessExecutor(Executor):
    def __init__(self, config, engine, sockets, gate):
        self.engine = engine
        size = config.parallel_config.world_size
        self.ranks = [engine.Rank(config, r, sockets and sockets[r], gate) for r in range(size)]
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

    def plan(self, scheduler_output):
        """For each request, the arguments of `Rank.forward` and the tokens sampled."""
        scheduler, work, sampled = self.engine.core.scheduler, [], []
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request, result = scheduler.requests[request_id], self.engine.results[request_id]
            end = request.num_computed_tokens
            (blocks,) = scheduler.kv_cache_manager.get_block_ids(request_id)
            inputs = self.engine.Rank.inputs(request, end)
            work.append((inputs, end - count, np.array(blocks), result))
            result["computed_tokens"] += count
            if request.sampling_params.extra_args["rig_lacks_image"]:  # It would embed text.
                result["wrong_bytes"] += max(0, IMAGE.offset + IMAGE.length - (end - count))
            sampled.append([1000] if end >= request.num_tokens else [])
        return work, sampled

    def execute_model(self, scheduler_output, non_block=False):
        work, sampled = self.plan(scheduler_output)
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
    Rank = Rank
    Executor = InProcessExecutor

    def __init__(self, model_dir, transfer, rank_sockets=None, gate=None, **options):
        """`gate` is a file that the ranks wait for, between building the agent and publishing."""
        self.results, self.adapters = {}, {}
        self.paused = False
        config = build_config(model_dir, transfer, **options)
        self.core = EngineCore(
            config, lambda config: self.Executor(config, self, rank_sockets, gate), False
        )
        # Room to schedule images, which the text model's config does not give.
        self.core.scheduler.max_num_encoder_input_tokens = 2048
        self.core.scheduler.encoder_cache_manager = EncoderCacheManager(2048)

    @property
    def busy(self):
        return not self.paused and self.core.scheduler.has_requests()

    @property
    def workers(self):
        return [rank.connector.connector_worker for rank in self.core.model_executor.ranks]

    def step(self):
        """Returns whether any token was computed."""
        outputs, computed = self.core.step()
        for batch in outputs.values():
            for output in batch.outputs:
                if output.finished and output.request_id in self.results:
                    self.results[output.request_id] |= {
                        "finish": str(output.finish_reason),
                        "params": output.kv_transfer_params,
                        "finished_at": time.monotonic(),
                    }
        return computed

    def submit(self, request_id, prompt, params, max_tokens=1, lora=None, image=None, **fields):
        """`lora` is a name, or a name and a folder. `absent_image` is meant, and not given."""
        absent_image, adapter = fields.pop("absent_image", None), None
        if lora:
            name, path = (lora, "/no/weights") if isinstance(lora, str) else lora
            fields["lora_request"] = LoRARequest(name, 1, str(path))
            adapter = self.adapters.get(name) or adapter_bytes(name, path)
        if image:
            fields["mm_features"] = [MultiModalFeatureSpec(None, "image", image, IMAGE)]
        extra_args = {
            "kv_transfer_params": params,
            "rig_meant": repr((fields.get("cache_salt"), adapter, image or absent_image)).encode(),
            "rig_lacks_image": bool(absent_image),
        }
        self.results[request_id] = {"computed_tokens": 0, "compared_bytes": 0, "wrong_bytes": 0}
        self.results[request_id]["submitted_at"] = time.monotonic()
        sampling = SamplingParams(max_tokens=max_tokens, temperature=0, extra_args=extra_args)
        request = EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=prompt,
            sampling_params=sampling,
            arrival_time=time.time(),
            **dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt"])
            | {"data_parallel_rank": None}
            | fields,
        )
        self.admit(*self.core.preprocess_add_request(request))
        if request.abort_immediately:
            self.results[request_id]["finish"] = "abort"

    def admit(self, request, wave):
        self.core.add_request(request, wave)

    def abort(self, request_id):
        self.core.abort_requests([request_id])
        if request_id in self.results:
            self.results[request_id].setdefault("finish", "abort")

    def result(self, request_id):
        return self.results[request_id] if "finish" in self.results[request_id] else None

    def exchange(self, submissions=(), aborts=()):
        """Submits and aborts in bulk, and returns and forgets the results that are in."""
        for request_id, prompt, params, options in submissions:
            self.submit(request_id, prompt, params, **options)
        for request_id in aborts:
            self.abort(request_id)
        finished = [id_ for id_, result in self.results.items() if "finish" in result]
        return {request_id: self.results.pop(request_id) for request_id in finished}

    def pause(self, paused=True):
        self.paused = paused

    def add_adapter(self, name, path, in_place=False):
        self.adapters[name] = adapter_bytes(name, path)
        self.core.add_lora(LoRARequest(name, 1, str(path), load_inplace=in_place))

    def rpc(self, method, **options):
        self.core.collective_rpc(method, kwargs=options)

    def behind_the_cores_back(self, method, **options):
        self.core.model_executor.collective_rpc(method, kwargs=options)

    def set_weight_version(self, version):
        self.core.set_weight_version(version)

    def reload(self, checkpoint, forget_own_kv=False):
        """vLLM leaves it to the operator to end requests and clear the cache before this."""
        if forget_own_kv:
            for request_id in list(self.results):
                self.abort(request_id)
            manager = self.core.scheduler.kv_cache_manager
            manager.evict_blocks(set(range(manager.block_pool.num_gpu_blocks)))
        self.rpc("reload_weights", weights_path=str(checkpoint))

    def lend_kv_cache(self):
        for rank in self.core.model_executor.ranks:
            rank.lends_kv_cache = True

    def sleep(self, **options):
        self.core.sleep(level=1, **options)

    def wake_up(self):
        self.core.wake_up()

    def free_blocks(self):
        return self.core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def used_blocks(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - self.free_blocks()  # One is the null block.

    def remote_agents(self):
        return sum(len(worker.nixl_wrapper.loaded) for worker in self.workers)

    def reads_in_flight(self):
        return sum(len(worker._recving_transfers) for worker in self.workers)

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

    def remote_engines(self):
        """How many other engines vLLM's own tables still hold descriptors or plans for."""
        worker = self.workers[0]
        tables = [worker.tp_mappings, worker.dst_num_blocks, worker.kv_caches_base_addr]
        return len(set().union(*tables) - {worker.engine_id})

    def paint_free_blocks(self):
        """Overwrites every block that no request has, and returns their ids."""
        pool = self.core.scheduler.kv_cache_manager.block_pool
        free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        for values in self.core.model_executor.ranks[0].values:
            values[free] = PAINT
        return free

    def still_painted(self, blocks):
        return all((v[blocks] == PAINT).all() for v in self.core.model_executor.ranks[0].values)
