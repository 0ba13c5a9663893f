"""An engine with no model: vLLM's real EngineCore, scheduler, KV caches, connector and NIXL.

In place of a forward pass, each rank writes bytes that follow from the tokens, and compares every
cached byte of the request with what it should be. All ranks live in the caller's process, and
messages between them and the scheduler are pickled, as under a real executor. It has vLLM's
defaults for a GPU: async scheduling, and attention that takes either order of layers and blocks.

This module is imported only in a host process (see host.py), never by pytest.
"""

import importlib
import inspect
import json
import queue
import re
import time
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file
from tqdm import tqdm
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore, EngineShutdownState
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.serial_utils import run_method

from rig.architectures import import_classes
from rig.calls import use_kv_layouts
from rig.checkpoints import ensure_weights
from rig.connector_config import transfer_config
from rig.rank import PAINT, Rank
from rig.runner import sent

IMAGE = PlaceholderRange(offset=1, length=8)
FILLER = 1000  # The token that it samples.


def build_config(model_dir, transfer=None, tp=1, pp=1, async_scheduling=True, **options):
    arguments = {
        "model": str(model_dir),
        "async_scheduling": False,  # The CPU platform would turn it off in any case.
        "block_size": 32,
        "enforce_eager": True,
        "kv_transfer_config": transfer and KVTransferConfig(**transfer),
        "max_model_len": 2048,
        "pipeline_parallel_size": pp,
        "skip_tokenizer_init": True,
        "tensor_parallel_size": tp,
    }
    # For the sake of a forward pass, 0.35 insists on a Triton for the CPU, and on some processors
    # overrides the type of Mamba's states.
    with (
        patch("vllm.triton_utils.HAS_TRITON", True),
        patch("torch.cpu._is_avx512_bf16_supported", lambda: False),
    ):
        config = EngineArgs(**arguments | options).create_engine_config()
    config.scheduler_config.async_scheduling = async_scheduling
    return config


def warm_up(model_dir):
    """Pays once, before the fork, for what each process's first engine would."""
    tqdm.monitor_interval = 0  # Or vLLM's loader starts a thread, which tests would take for ours.
    import_classes(None, "LlamaForCausalLM")
    use_kv_layouts(None, "LBHNC", "BLHNC")
    build_config(model_dir)
    KVConnectorFactory.get_connector_class(KVTransferConfig(**transfer_config("", "kv_both", "")))
    if hasattr(nixl_utils, "check_nixl_version"):
        nixl_utils.check_nixl_version("1.5.0")
    # UCX spins for 0.4 s as it loads. Threads and transports come only with a backend.
    without_backends = nixl_utils.nixl_agent_config(backends=[])
    nixl_utils.NixlWrapper("warm-up", without_backends).get_plugin_params("UCX")
    importlib.import_module("rig.frozen")


def adapter_bytes(name, path):
    """An adapter with no files is what its name says."""
    return b"".join(file.read_bytes() for file in sorted(Path(path).glob("*"))) or name


class WithTokens:
    """A request with the worker's list of its tokens, which can be ahead of the scheduler's."""

    def __init__(self, request, tokens):
        self.request, self.all_token_ids = request, tokens

    def __getattr__(self, name):
        return getattr(self.request, name)


class LateFuture(Future):
    """Its work is done when its result is first asked for."""

    def __init__(self, work):
        super().__init__()
        self._work = work

    def result(self, timeout=None):
        if not self.done():
            self.set_result(self._work())
        return super().result()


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
            if runner := getattr(rank, "runner", None):  # Its work follows the steps in the stream.
                runner.synchronize()
            with rank.in_place():
                answers.append(run_method(rank, method, args, kwargs or {}))
        return answers

    def plan(self, scheduler_output):
        """For each request, the arguments of `Rank.forward` and the tokens sampled."""
        scheduler, work, sampled = self.engine.core.scheduler, [], []
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request, result = scheduler.requests[request_id], self.engine.result_of(request_id)
            end = request.num_computed_tokens
            (blocks,) = scheduler.kv_cache_manager.get_block_ids(request_id)
            known = request
            if (in_flight := end - request.num_tokens) > 0:
                known = WithTokens(request, [*request.all_token_ids, *[FILLER] * in_flight])
            inputs = self.engine.Rank.inputs(known, end)
            work.append((inputs, end - count, np.array(blocks), result))
            result["computed_tokens"] += count
            if request.sampling_params.extra_args["rig_lacks_image"]:  # It would embed text.
                result["wrong_bytes"] += max(0, IMAGE.offset + IMAGE.length - (end - count))
            sampled.append([FILLER] if end >= request.num_tokens else [])
        return work, sampled

    def execute_model(self, scheduler_output, non_block=False):
        work, sampled = self.plan(scheduler_output)
        request_ids = list(scheduler_output.num_scheduled_tokens)
        fields = {"req_ids": request_ids, "sampled_token_ids": sampled}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:  # Until 0.35.
            fields["req_id_to_index"] = {id_: index for index, id_ in enumerate(request_ids)}
        steps = [rank.execute_model(sent(scheduler_output), work) for rank in self.ranks]

        def output():
            outputs = [ModelRunnerOutput(**fields, kv_connector_output=step()) for step in steps]
            return self.kv_output_aggregator.aggregate(outputs)

        self._output = LateFuture(output)
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def shutdown(self):
        for rank in self.ranks:
            rank.shutdown()


class Core(EngineCore):
    """Its outputs leave as those of a core in its own process do."""

    def __init__(self, *arguments):
        self.output_queue = queue.Queue()
        super().__init__(*arguments)


class Engine:
    Core = Core
    Rank = Rank
    Executor = InProcessExecutor

    def __init__(self, model_dir, transfer, rank_sockets=None, gate=None, **options):
        """`gate` is a file that the ranks wait for, between building the agent and publishing."""
        self.results, self.adapters = {}, {}
        self.paused = False
        ensure_weights(Path(model_dir))
        config = build_config(model_dir, transfer, **options)
        self.core = self.Core(
            config, lambda config: self.Executor(config, self, rank_sockets, gate), False
        )
        # Room to schedule images, which the text model's config does not give.
        self.core.scheduler.max_num_encoder_input_tokens = 2048
        self.core.scheduler.encoder_cache_manager = EncoderCacheManager(2048)

    @property
    def busy(self):
        return not self.paused and self.has_work

    @property
    def has_work(self):
        return self.core.scheduler.has_requests() or bool(self.core.batch_queue)

    @property
    def workers(self):
        return [rank.connector.connector_worker for rank in self.core.model_executor.ranks]

    def step(self):
        """One turn of vLLM's busy loop. Returns whether it has launched a forward pass."""
        outputs, computed = self.core.step_fn()
        for item in (outputs or {}).items():
            self.core.output_queue.put_nowait(item)
        self.core.post_step(computed)
        while not self.core.output_queue.empty():
            for output in self.core.output_queue.get()[1].outputs:
                if output.finished and output.request_id in self.results:
                    self.results[output.request_id] |= {
                        "finish": str(output.finish_reason),
                        "params": output.kv_transfer_params,
                        "finished_at": time.monotonic(),
                    }
        return computed

    def submit(self, request_id, prompt, params, max_tokens=1, lora=None, image=None, **fields):
        """`lora` is a name, or a name and a folder. `absent_image` is meant, and not given.

        An `image` beside that is a stand-in. `form` names the field that holds its data.
        """
        form = fields.pop("form", "pixel_values")
        absent_image, adapter = fields.pop("absent_image", None), None
        if lora:
            name, path = (lora, "/no/weights") if isinstance(lora, str) else lora
            fields["lora_request"] = LoRARequest(name, 1, str(path))
            adapter = self.adapters.get(name) or adapter_bytes(name, path)
        if image:
            data = MultiModalKwargsItem({form: MultiModalKwargsItem.dummy()["dummy"]})
            fields["mm_features"] = [MultiModalFeatureSpec(data, "image", image, IMAGE)]
        extra_args = {
            "kv_transfer_params": params,
            "rig_meant": repr((fields.get("cache_salt"), adapter, absent_image or image)).encode(),
            "rig_lacks_image": bool(absent_image),
        }
        self.results[request_id] = {"computed_tokens": 0, "compared_bytes": 0, "wrong_bytes": 0}
        self.results[request_id]["submitted_at"] = time.monotonic()
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            prompt_logprobs=fields.pop("prompt_logprobs", None),
            extra_args=extra_args,
            output_kind=RequestOutputKind.FINAL_ONLY,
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
        self.admit(*self.core.preprocess_add_request(request))
        if request.abort_immediately:
            self.results[request_id]["finish"] = "abort"

    def admit(self, request, wave):
        self.core.add_request(request, wave)

    def abort(self, request_id):
        self.core.abort_requests([request_id])
        if request_id in self.results:
            self.results[request_id].setdefault("finish", "abort")

    def result_of(self, request_id):
        """By an id in the scheduler, which may be an alias."""
        return self.results[re.sub(r"-again-[0-9a-f]{8}-[0-9]+$", "", request_id)]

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

    def set_paused(self, mode):
        """vLLM's own pause, in the states that its core's process sets. None resumes."""
        states = {None: PauseState.UNPAUSED, "keep": PauseState.PAUSED_ALL}
        self.core.scheduler.set_pause_state(states.get(mode, PauseState.PAUSED_NEW))

    def request_shutdown(self):
        """As the handler of SIGTERM does."""
        self.core.shutdown_state = EngineShutdownState.REQUESTED

    def pace(self, step_seconds):
        """From now on a forward pass takes this long, as on a GPU."""
        for rank in self.core.model_executor.ranks:
            rank.runner.device_seconds = step_seconds

    def pace_prefill(self, seconds_per_token):
        """From now on each token adds this much to a forward pass."""
        for rank in self.core.model_executor.ranks:
            rank.runner.token_seconds = seconds_per_token

    def lengthen_step(self, seconds):
        self.core.scheduler.connector.connector_scheduler._pulse._stepped -= seconds

    def add_adapter(self, name, path, in_place=False):
        self.adapters[name] = adapter_bytes(name, path)
        self.core.add_lora(LoRARequest(name, 1, str(path), load_inplace=in_place))

    def hand_over_adapter(self, name, folder):
        """As a trainer does. Requests then give its name alone."""
        self.adapters[name] = adapter_bytes(name, folder)
        config = json.loads((folder / "adapter_config.json").read_text())
        arrays = load_file(folder / "adapter_model.safetensors")
        self.rpc("extension_that_hands_over", name=name, arrays=arrays, config=config)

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

    def sleep(self, level=1, **options):
        if options.get("mode") == "keep":  # As a served engine does, it ends the step in flight.
            self.core.pause_scheduler("keep", clear_cache=False)
            while self.core.batch_queue:
                self.step()
        self.core.sleep(level=level, **options)

    def wake_up(self):
        self.core.wake_up()

    def reset_prefix_cache(self):
        return self.core.reset_prefix_cache()

    def unfinished(self):
        return len(self.core.scheduler.requests)

    def refill(self, prompt):
        """Computes a cached prompt again, into the blocks that it has."""
        pool = self.core.scheduler.kv_cache_manager.block_pool
        blocks = [block for block in pool.blocks if block.block_hash]
        blocks.sort(key=lambda block: block.block_hash_num_tokens)
        pool.evict_blocks({block.block_id for block in blocks})
        pool.touch(blocks)
        pool.free_blocks(blocks)
        self.submit("refill", prompt, None)
        while self.has_work:
            self.step()
        assert all(block.block_hash for block in blocks)

    def move_on(self, rank):
        """As if that rank alone had begun a step that reuses every block."""
        self.workers[rank]._tags.clear()
        for values in self.core.model_executor.ranks[rank].values:
            values[:] = PAINT

    def has_heard_of_copies(self):
        return any(worker._hold._taken for worker in self.workers)

    def free_blocks(self):
        return self.core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def used_blocks(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - self.free_blocks()  # One is the null block.

    def queued(self):
        """How many requests vLLM counts as waiting, and how many of them its steps look at."""
        return self.core.scheduler.get_request_counts()[1], len(self.core.scheduler.waiting)

    def remote_agents(self):
        return sum(len(worker.nixl_wrapper.loaded) for worker in self.workers)

    def reads_in_flight(self):
        return sum(len(worker._recving_transfers) for worker in self.workers)

    def uses_host_buffers(self):
        return self.workers[0].use_host_buffer

    def agent(self):
        """Rank 0's agent, as NIXL itself describes it."""
        agent = self.workers[0].nixl_wrapper
        threads = agent.get_backend_params("UCX").get("num_threads")
        return {"name": agent.name, "backends": list(agent.backends), "threads": threads}

    def hold_back(self, request_id):
        """Keeps one request in the queue while the engine steps, as a full KV cache would."""
        manager = self.core.scheduler.kv_cache_manager
        allocate = vars(manager).setdefault("unless_held_back", manager.allocate_slots)

        def allocate_slots(request, *arguments, **options):
            if request.request_id == request_id:
                return None
            return allocate(request, *arguments, **options)

        manager.allocate_slots = allocate_slots

    def fill_batch(self, full):
        """While it is full the engine steps, and takes no request from its queue."""
        scheduler = self.core.scheduler
        scheduler.max_num_active_reqs = 0 if full else scheduler.max_num_running_reqs

    def remote_engines(self):
        """How many other engines vLLM's own tables still hold descriptors or plans for."""
        worker = self.workers[0]
        tables = [worker._remote_agents, worker.dst_num_blocks, worker.kv_caches_base_addr]
        tables.append(getattr(worker, "source_ranks", None) or getattr(worker, "tp_mappings", {}))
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

    def overwritten(self, blocks):
        """How many of these painted blocks have been written to."""
        values = self.core.model_executor.ranks[0].values
        return sum(any((v[block] != PAINT).any() for v in values) for block in blocks)
