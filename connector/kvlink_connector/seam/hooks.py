"""How `seam/` wraps vLLM's methods and looks up the stack. Each raises if its target is missing.

vLLM gives a connector no hook to see weights or adapters replaced, or graphs captured. It builds a
connector inside a method of its engine core or its worker, so those are found on the stack. Methods
are wrapped on that one object, and each wrapper calls the method that it replaces.
"""

import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from kvlink_connector.rebinding import rebound
from kvlink_connector.seam import contract
from kvlink_connector.seam.contract import UnsupportedVllm
from kvlink_connector.settings import read_settings

Method = Callable[..., Any]

_ASK = "kvlink_ask"  # A method that each worker is given, for the scheduler to call.
_handshaking = threading.local()


def on_stack(kind: type) -> Any:
    """The nearest caller's variable of that type."""
    frame = inspect.currentframe()
    while frame is not None:
        for value in list(frame.f_locals.values()):
            if kind in type(value).__mro__:  # Not `isinstance`, which runs a proxy's own code.
                return value
        frame = frame.f_back
    raise UnsupportedVllm(f"it came to the connector without its {kind.__name__}")


def refuse_untested_release() -> None:
    """For when vLLM looks up the connector's class. It passes no config then, but holds one."""
    from vllm.config import KVTransferConfig

    if contract.is_tested():
        return
    if not read_settings(on_stack(KVTransferConfig).kv_connector_extra_config).untested_vllm:
        raise UnsupportedVllm(
            "an untested release may give wrong text. To start all the same, set "
            '"kvlink_untested_vllm": true in kv_connector_extra_config'
        )


def config_being_built() -> Any:
    """vLLM's config, if its constructor is among the callers. No weights have been read then."""
    from vllm.config import VllmConfig

    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is inspect.unwrap(VllmConfig.__post_init__).__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def wrap(target: object, name: str, around: Method) -> None:
    """`around` gets the method, and then its arguments."""
    if (method := getattr(target, name, None)) is None:
        raise UnsupportedVllm(f"its {type(target).__name__} has no {name}")
    # vLLM decodes a call's arguments by the method's signature.
    setattr(target, name, functools.update_wrapper(functools.partial(around, method), method))


def after_core_calls(core: Any, listeners: Mapping[str, Callable[[Any], None]]) -> None:
    """Each listener gets the call's first argument, once the call has returned."""

    def around(listener: Method, method: Method, *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        listener((*arguments, *options.values())[0])
        return result

    for name, listener in listeners.items():
        wrap(core, name, functools.partial(around, listener))


def around_core_calls(
    core: Any, guards: Mapping[str, Callable[[Any], AbstractContextManager[None]]]
) -> None:
    """Each guard gets the call's first argument, and is held while the call runs."""

    def around(guard: Method, method: Method, *arguments: Any, **options: Any) -> Any:
        with guard((*arguments, *options.values())[0]):
            return method(*arguments, **options)

    for name, guard in guards.items():
        wrap(core, name, functools.partial(around, guard))


def ignore_hits(connector: Any, applies: Callable[[Any], bool]) -> None:
    """The connector is still asked, as when `MultiConnector` prefers another child's answer."""

    def around(match: Method, request: Any, *arguments: Any, **options: Any) -> Any:
        answer = match(request, *arguments, **options)
        return (0, False) if applies(request) else answer

    wrap(connector, "get_num_new_matched_tokens", around)


def guard_allocations(
    cache: Any,
    may_compute: Callable[[Any, int], bool],
    on_full: Callable[[], None],
    starting: Method | None,
) -> None:
    """Keeps a request out of a step, unless it may be computed after that many newly found tokens.

    vLLM allocates once it has settled where a request starts, whatever the connector told it.
    `starting` is called in place of an allocation for a request that is not running.
    """

    def around(allocate: Method, request: Any, *arguments: Any, **options: Any) -> Any:
        # These come by name. If they ever do not, the count is too low, which is the safe side.
        hits = options.get("num_new_computed_tokens", 0)
        found = hits + options.get("num_external_computed_tokens", 0)
        loads = options.get("delay_cache_blocks")
        if not (loads or may_compute(request, found)):
            return None
        if starting and "new_computed_blocks" in options:
            call = functools.partial(or_full, allocate, request, *arguments, **options)
            return starting(call, request, **options)
        return or_full(allocate, request, *arguments, **options)

    def or_full(allocate: Method, *arguments: Any, **options: Any) -> Any:
        if (blocks := allocate(*arguments, **options)) is None:
            on_full()
        return blocks

    wrap(cache, "allocate_slots", around)


def watch_worker(worker: Any, watch: Any, names: tuple[str, ...]) -> None:
    """Wraps the model's `load_weights`, and the worker's methods, in those of `watch`."""
    wrap(worker.get_model(), "load_weights", watch.load_weights)
    # A plugin's worker that is not built on one of vLLM's may have no way to replace weights.
    if sum(base.__module__.startswith("vllm.") for base in type(worker).__mro__) > 1:
        contract.check(contract.WORKER, worker)
    for name in (name for name in names if hasattr(worker, name)):
        wrap(worker, name, getattr(watch, name))
    wrap(worker, "apply_model", watch.foreign_call)
    if path := worker.vllm_config.parallel_config.worker_extension_cls:
        for name, _ in inspect.getmembers(pkgutil.resolve_name(path), inspect.isfunction):
            if not name.startswith("_"):
                wrap(worker, name, watch.foreign_call)


def answer_scheduler(worker: Any, **answers: Method) -> None:
    setattr(worker, _ASK, lambda question, *arguments: answers[question](*arguments))


def ask_workers(core: Any, question: str, *arguments: object) -> list[Any]:
    """Calls the method that each worker has given to `answer_scheduler` under that name."""
    return list(core.model_executor.collective_rpc(_ASK, args=(question, *arguments)))


def before_steps(worker: Any, listener: Callable[[Any], None]) -> None:
    """It gets each connector's metadata. Before 0.36 vLLM zeroes blocks before it calls one."""

    def tell(metadata: Any) -> None:
        listener(metadata)
        for child in getattr(metadata, "metadata", ()):  # A MultiConnector's.
            tell(child)

    def around(execute: Method, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        tell(getattr(scheduler_output, "kv_connector_metadata", None))
        return execute(scheduler_output, *arguments, **options)

    wrap(worker, "execute_model", around)


def around_captures(worker: Any, guard: Callable[[], AbstractContextManager[None]]) -> None:
    """vLLM captures CUDA graphs in this method, at the start and again when elastic EP rescales."""

    def around(method: Method, *arguments: Any, **options: Any) -> Any:
        with guard():
            return method(*arguments, **options)

    wrap(worker, "compile_or_warm_up_model", around)


def building_agent(module: object, build: Method) -> AbstractContextManager[None]:
    return rebound(module, "NixlWrapper", build)


def divert_handshakes(module: object) -> None:
    """Outside `handshaking` the socket is still vLLM's, so stock connectors in the process work."""

    def around(connect: Method, *arguments: Any) -> Any:
        socket = getattr(_handshaking, "socket", None)
        return connect(*arguments) if socket is None else nullcontext(socket)

    wrap(module, "zmq_ctx", around)


@contextmanager
def handshaking(socket: object) -> Iterator[None]:
    """vLLM's handshakes on this thread talk to `socket`."""
    _handshaking.socket = socket
    try:
        yield
    finally:
        _handshaking.socket = None
