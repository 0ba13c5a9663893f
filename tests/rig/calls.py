"""Functions that tests run inside a host. They import vLLM late, as pytest imports this too."""

import ctypes
import gc
import importlib
import os
import pkgutil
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

    from kvlink_connector.describe import content_of

    request = Request("request", prompt, SamplingParams(), None)
    request.append_output_token_ids(generated)
    content = content_of(request, count)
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
    from kvlink_connector.fence import FenceReader

    FenceReader.verdict = lambda self, check: check.transfer.done() or None


def native_threads(host):
    """How many threads the process has, apart from gRPC's pool, which grows and shrinks itself."""
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    return sum(not name.startswith(("event_engine", "lifeguard", "grpc")) for name in names)


def import_connector_without(host, method):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    delattr(base_worker.NixlBaseConnectorWorker, method)
    importlib.reload(importlib.import_module("kvlink_connector.seam"))


def enter_network(host, namespace):
    """For this thread and those that it starts, so call it before any engine."""
    enter(f"/run/netns/{namespace}")


def collect_garbage(host):
    gc.unfreeze()  # Each engine freezes the heap as it starts, with its predecessors in it.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def connector_class(host, name):
    return getattr(importlib.import_module("kvlink_connector"), name).__module__
