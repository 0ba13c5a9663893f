"""Functions that the tests of the seam run inside a host, as those of calls.py are."""

import importlib
import pkgutil
import sys
import threading
from importlib import metadata

from packaging.requirements import Requirement


def pretend_version(host, version):
    importlib.import_module("vllm").__version__ = version


def count_model_loads(host):
    """How many there have been since the first of these calls."""
    from rig.rank import Rank

    if not hasattr(host, "model_loads"):
        host.model_loads, load = [], Rank.load_model
        Rank.load_model = lambda rank: host.model_loads.append(rank) or load(rank)
    return len(host.model_loads)


def remove(host, path, name):
    for base in pkgutil.resolve_name(path).__mro__[:-1]:
        if name in vars(base):
            delattr(base, name)


def rename_parameters(host, path, name):
    setattr(pkgutil.resolve_name(path), name, lambda self, renamed: None)


def import_connector_again(host):
    importlib.reload(importlib.import_module("kvlink_connector.seam.pull"))


def derive_rank_from_a_vllm_worker(host):
    from rig.rank import Rank

    Rank.__module__ = "vllm.v1.worker.some_worker"


def build_connectors_off_the_stack(host, role):
    """As a release might that builds them on another thread."""
    from concurrent.futures import ThreadPoolExecutor

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    create = KVConnectorFactory.create_connector

    def elsewhere(*arguments, **options):
        if role not in (getattr(each, "name", "") for each in (*arguments, *options.values())):
            return create(*arguments, **options)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(create, *arguments, **options).result()

    KVConnectorFactory.create_connector = elsewhere


def breaches(host):
    """Checks the whole table, and returns the methods that we override and that it lacks."""
    from kvlink_connector.seam import contract
    from kvlink_connector.seam.pull import connector, scheduler, transfers, worker

    for path in contract.TABLE:
        contract.check(path)
    ours = {
        connector.NixlConnector: contract.CONNECTOR,
        scheduler.Scheduler: contract.NIXL_SCHEDULER,
        transfers.Transfers: contract.NIXL_WORKER,
        worker.Worker: contract.NIXL_WORKER,
    }
    return [
        name
        for kind, path in ours.items()
        for name, member in vars(kind).items()
        if callable(member) or isinstance(member, classmethod)
        if hasattr(pkgutil.resolve_name(path), name)
        if name not in (word["name"] for word in contract.words(path))
    ]


def outdated_dependencies(host):
    """Those that are imported here, at a version that this release of vLLM does not admit."""
    needs = map(Requirement, metadata.requires("vllm"))
    return [
        str(need)
        for need in needs
        if not need.marker and need.name.replace("-", "_") in sys.modules
        if metadata.version(need.name) not in need.specifier
    ]


def supports_checkpoint(host, name):
    core = host.engines[name].core
    core.vllm_config.model_config.checkpoint_prepare_on_startup = True
    return core.scheduler.connector.supports_checkpoint(core.vllm_config)


def begin_capture(host, name):
    """Calls the worker as elastic EP does. The capture lasts until `end_capture`."""
    (rank,) = host.engines[name].core.model_executor.ranks
    began, host.captured = threading.Event(), threading.Event()
    rank.capture = lambda: began.set() or host.captured.wait()
    threading.Thread(target=rank.compile_or_warm_up_model).start()
    began.wait()


def end_capture(host):
    host.captured.set()


def link_states(host, name):
    with host.engines[name].workers[0]._links.table() as table:
        return [report.state for report in table.whole_state()]


def watch_steps(host, name):
    """Records, for each step, the calls of the connector and of the forward pass."""
    (rank,) = host.engines[name].core.model_executor.ranks
    host.steps = []

    def record(owner, method, note):
        call = getattr(owner, method)
        setattr(owner, method, lambda *args, **options: note(method) or call(*args, **options))

    record(rank, "step", lambda _: host.steps.append([]))
    record(rank, "forward", lambda method: host.steps[-1].append(method))
    for method in "finish_forward", "start_load_kv", "get_transfer_results":
        record(rank.connector, method, lambda method: host.steps[-1].append(method))


def steps(host):
    return host.steps


def change_weights_unannounced(host, name):
    worker = host.engines[name].workers[0]
    worker._profile.weights_name = ""
    worker._profile.weights = "other"
