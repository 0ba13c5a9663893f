"""Functions that tests run inside a host. They import vLLM late, as pytest imports this too."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pkgutil
import sys
import threading
from pathlib import Path

from rig.namespace import enter


def start_engine(host, name, *arguments, kind="rig.weightless:Engine", **options):
    host.engines[name] = pkgutil.resolve_name(kind)(*arguments, **options)


def stop_engine(host, name):
    host.engines.pop(name).core.shutdown()


def on_engine(host, name, method, *arguments, **options):
    return getattr(host.engines[name], method)(*arguments, **options)


def python_threads(host):
    return sorted(thread.name for thread in threading.enumerate())


def digested_tokens(host, prompt, generated, count):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    from kvlink_connector.seam.request import read_request

    request = Request("request", prompt, SamplingParams(), None)
    request.append_output_token_ids(generated)
    content = read_request(request).content(count, "")
    request.append_output_token_ids(0)  # Fails if the content has borrowed vLLM's buffer.
    return list(content.token_ids)


def vllm_version(host):
    import vllm

    return vllm.__version__


def set_environment(host, **variables):
    os.environ.update(variables)


def watch_loads(host):
    """Records each remote agent that NIXL loads in this host from now on."""
    from vllm.distributed.nixl_utils import NixlWrapper

    host.loads, load = [], NixlWrapper.add_remote_agent

    def recording(agent, metadata):
        host.loads.append(name := load(agent, metadata))
        return name

    NixlWrapper.add_remote_agent = recording


def loads(host):
    return host.loads


def open_the_fence(host):
    from kvlink_connector.wire.fence import FenceReader

    FenceReader.verdict = lambda self, check: check.transfer.done() or None


def native_threads(host):
    """How many threads the process has, apart from gRPC's pool, which grows and shrinks itself."""
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    return sum(not name.startswith(("event_engine", "lifeguard", "grpc")) for name in names)


def enter_network(host, namespace):
    """For this thread and those that it starts, so call it before any engine."""
    enter(f"/run/netns/{namespace}")


def collect_garbage(host):
    gc.unfreeze()  # Each engine freezes the heap as it starts, with its predecessors in it.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def connector_class(host, name):
    return getattr(importlib.import_module("kvlink_connector"), name).__module__


def connector_file(host):
    return importlib.import_module("kvlink_connector").__file__


def as_pickle(host, folder):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def use_gelu(config):
    config.hidden_act = "gelu"
    return config


def after_loading_weights(host, function, *arguments):
    from rig.rank import Rank

    load_model = Rank.load_model
    Rank.load_model = lambda rank: (load_model(rank), function(*arguments))


def after_reading_the_config(host, function, *arguments):
    from vllm.engine.arg_utils import EngineArgs

    read = EngineArgs.create_model_config
    EngineArgs.create_model_config = lambda given: (read(given), function(*arguments))[0]


def fail_to_read_configs(_):
    from vllm.transformers_utils import config

    def get_config(*arguments, **options):
        raise RuntimeError("the model's own code failed")

    config.get_config = get_config


def break_kvlink(module, function):
    """Returns a call that makes a function of the seam raise."""
    return functools.partial(_break, f"kvlink_connector.seam.{module}", function)


def _break(module, function, _):
    def fail(*arguments):
        raise AttributeError(f"a fault in {function}")

    setattr(importlib.import_module(module), function, fail)


def fail_once(host, method):
    """The next call of that method of the connector raises."""
    path, _, name = method.rpartition(".")
    kind = pkgutil.resolve_name(f"kvlink_connector.{path}")
    real = getattr(kind, name)

    def fail(*arguments):
        setattr(kind, name, real)
        raise KeyError(f"a fault in {method}")

    setattr(kind, name, fail)


def count_polls(host):
    """How often the host's ranks have looked for answers since the first of these calls."""
    from kvlink_connector.nixl.agent import Agent

    if not hasattr(host, "polls"):
        host.polls, gather = [], Agent.gather
        Agent.gather = lambda *arguments: host.polls.append(1) or gather(*arguments)
    return len(host.polls)


def count_checksums(host):
    """How many the host's ranks have taken since the first of these calls."""
    from kvlink_connector.seam import weight_watch

    if not hasattr(host, "checksums"):
        host.checksums, take = [], weight_watch.checksums
        weight_watch.checksums = lambda *about: host.checksums.append(1) or take(*about)
    return len(host.checksums)


def claim_quantization(host, method):
    """Only in the config, once the layers are built: quantised layers need a GPU."""
    from rig.rank import Rank

    initialize = Rank.initialize_from_config

    def quantized(rank, *arguments):
        rank.vllm_config.model_config.quantization = method
        initialize(rank, *arguments)

    Rank.initialize_from_config = quantized


def reload_one_rank(host, name, path):
    engine = host.engines[name]
    engine.core.model_executor.ranks[-1].reload_weights(weights_path=path)
    engine.rpc("synchronize_device")


def unwatched_ways_to_replace_weights(host):
    """Those of vLLM's real worker that the weightless rank does not have in the same form."""
    import inspect

    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    from rig.rank import Rank

    real = {name: getattr(Worker, name) for name in dir(Worker) if name.endswith("weight_update")}
    real |= {
        "update_weights": Worker.update_weights,
        "reload_weights": GPUModelRunner.reload_weights,
    }
    harmless = ("_", "has_", "start_draft")
    return [
        name
        for name, method in real.items()
        if not name.startswith(harmless)
        if list(inspect.signature(method).parameters)
        != list(inspect.signature(getattr(Rank, name, lambda: None)).parameters)
    ]


def watch_files_in_steps(host):
    host.opened, where, step = {"in a step": [], "between steps": []}, ["between steps"], host.step

    def marked_step():
        where[0] = "in a step"
        busy = step()
        where[0] = "between steps"
        return busy

    host.step = marked_step
    sys.addaudithook(
        lambda event, about: event == "open" and host.opened[where[0]].append(str(about[0]))
    )


def opened_files(host, folder):
    return {when: [f for f in files if f.startswith(folder)] for when, files in host.opened.items()}


def preempt_if_running(host, name):
    scheduler = host.engines[name].core.scheduler
    if not (running := list(scheduler.running)):
        return False
    with contextlib.suppress(RuntimeError):  # A step in flight keeps a decoder's blocks in use.
        scheduler.reset_prefix_cache(reset_running_requests=True)
    return all(request.num_preemptions for request in running)


def report_position_delta(host, delta):
    """As an M-RoPE model's worker does for each prompt."""
    from rig.weightless import Engine

    def admit(engine, request, wave, admit=Engine.admit):
        request.mrope_position_delta = delta if request.mm_features else 0
        admit(engine, request, wave)

    Engine.admit = admit


def watch_position_deltas(host):
    """Records what vLLM's model runner would take from each request that is computed."""
    from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta

    from rig.rank import Rank

    host.deltas, step = [], Rank.step

    def recording(rank, output, work):
        for request in output.scheduled_new_reqs:
            delta = get_transferred_mrope_position_delta(rank.vllm_config, request.sampling_params)
            host.deltas.append(delta)
        return step(rank, output, work)

    Rank.step = recording


def position_deltas(host):
    return host.deltas


def messages_to_the_sidecar(host):
    """How many the host's clients have sent since the first of these calls."""
    from kvlink_connector.sidecar import client

    if not hasattr(host, "messages"):
        host.messages, build = [], client.AttachRequest
        client.AttachRequest = lambda **fields: host.messages.append(1) or build(**fields)
    return len(host.messages)


def start_tracing(host, endpoint):
    """As vLLM's engine core does in its own process."""
    from vllm.tracing import init_tracer

    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "100"
    init_tracer("vllm.engine_core", endpoint)


def flush_traces(host):
    from opentelemetry import trace

    assert trace.get_tracer_provider().force_flush()


def offer_unregistered_memory(host):
    from kvlink_connector.seam.pull.transfers import Transfers
    from kvlink_connector.wire.region import Region

    Transfers.largest_registered = lambda worker: Region(1 << 12, 1 << 20)


def allow_sleep_mode(host):
    from vllm.platforms import current_platform

    type(current_platform).is_sleep_mode_available = lambda platform: True


def _links(host):
    (engine,) = host.engines.values()
    return engine.workers[0]._links


def close_links(host, whatever_their_state=False):
    """Those that are ready, as a sidecar's order would. Returns how many."""
    with _links(host).table() as table:
        keys = [report.incarnation for report in table.whole_state()]
        ready = [key for key in keys if whatever_their_state or table.find_ready(key)]
        for key in ready:
            table.on_close(key)
    return len(ready)


def abandoned_reads(host):
    return len(_links(host)._transport._agent._orphans)


def limit_silence(host, seconds):
    importlib.import_module("kvlink_connector.links.watchdog").SILENCE_LIMIT = seconds


def allow_loads_ahead(host, count):
    importlib.import_module("kvlink_connector.nixl.agent").LOADS_AHEAD = count


def use_kv_layouts(host, *names):
    """The CPU's attention takes only one layout, and a weightless engine runs no attention."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
    from vllm.v1.kv_cache_interface import KVCacheLayout

    layouts = tuple(KVCacheLayout[name] for name in names) or None
    for backend in CPUAttentionBackend, CPUMLABackend:
        backend.supported_kv_cache_layouts = classmethod(lambda _: layouts)
