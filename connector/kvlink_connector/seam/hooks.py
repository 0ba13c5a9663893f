"""The private names of vLLM's scheduler and engine core that KVLink touches.

vLLM gives a connector no hook to see weights or adapters replaced, or to fail one request. It
builds a connector inside a method of its engine core or its worker, so those are found on the
stack. Methods are wrapped on that one object, and each wrapper calls the method that it replaces.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import (
    NixlPullConnectorScheduler,
)

from kvlink_connector.seam.pull.messages import Published
from kvlink_connector.seam.pull.transfers import require

# A method that each worker is given, for the scheduler to call on all of them.
ASK = "kvlink_publication"
_ATTRIBUTES = (
    "_bounded_replay",
    "_has_mamba",
    "_is_hma_required",
    "_reqs_need_recv",
    "_truncate_request_for_prefill",
)


def owner(kind: type) -> Any:
    """None for a connector that was built by hand."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None


def wrap(target: object, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the method, and then its arguments. A method that is not there stays so."""
    if (method := getattr(target, name, None)) is None:
        return

    @functools.wraps(method)  # vLLM decodes a call's arguments by the method's signature.
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(method, *arguments, **options)

    setattr(target, name, wrapper)


class SeamScheduler(NixlPullConnectorScheduler):  # type: ignore[misc]
    cache: Any  # vLLM's KV cache manager, once it is bound.

    def __init__(self, vllm_config: Any, engine_id: str, kv_cache_config: Any) -> None:
        from vllm.v1.core.sched.interface import SchedulerInterface
        from vllm.v1.engine.core import EngineCore

        super().__init__(vllm_config, engine_id, kv_cache_config)
        require(self, "NIXL scheduler", *_ATTRIBUTES)
        # Such a cache is right for one count of tokens, and not for any fewer.
        self.keeps_state: bool = self._has_mamba or self._bounded_replay
        self.drops_old_blocks: bool = self._is_hma_required
        self._vllm_scheduler = owner(SchedulerInterface)
        self._core = owner(EngineCore)

    def watch_core(
        self,
        after_rpc: Callable[[], None],
        on_version: Callable[[str], None],
        on_adapter_added: Callable[[Any], None],
        on_adapter_removed: Callable[[int], None],
        on_adapter_used: Callable[[Any], None],
    ) -> None:
        """All are called between steps, but the last, which runs on vLLM's input thread."""
        if self._core is None:
            return
        require(self._vllm_scheduler, "scheduler", "encoder_cache_mismatch_reqs", "requests")
        hooks = {
            "collective_rpc": _then(lambda *_, **__: after_rpc()),
            "set_weight_version": _then(lambda weight_version: on_version(weight_version)),
            "add_lora": _then(lambda lora_request: on_adapter_added(lora_request)),
            "remove_lora": _then(lambda lora_id: on_adapter_removed(lora_id)),
            "preprocess_add_request": _then(lambda request: on_adapter_used(request.lora_request)),
        }
        require(self._core, "engine core", *hooks)
        for name, hook in hooks.items():
            wrap(self._core, name, hook)

    def ask_ranks(self, version: str | None = None, disagree: bool = False) -> list[Published]:
        """What the ranks have published since they last told the scheduler."""
        if self._core is None:
            return []
        answers = self._core.model_executor.collective_rpc(ASK, args=(version, disagree))
        return [answer for answer in answers if isinstance(answer, Published)]

    def requests(self) -> Iterable[Any]:
        return self._vllm_scheduler.requests.values() if self._vllm_scheduler else ()

    def open_requests(self) -> tuple[list[Any], bool]:
        """Those not finished, oldest first, and whether any is due a step. For any thread."""
        if self._vllm_scheduler is None:
            return [], False
        requests = [r for r in list(self.requests()) if not r.is_finished()]
        return requests, self._vllm_scheduler.get_num_unfinished_requests() > 0

    def end_with_error(self, request_id: str) -> None:
        """After this step, by vLLM's own way to fail a request whose media it cannot encode."""
        self._vllm_scheduler.encoder_cache_mismatch_reqs.add(request_id)

    def read_is_queued(self, request_id: str) -> bool:
        """Whether the next step's metadata will have it."""
        return request_id in self._reqs_need_recv

    def stock_count(self, request: Any, cached: int) -> int:
        """How many tokens vLLM's own connector would load."""
        return int(super().get_num_new_matched_tokens(request, cached)[0])

    def stock_offer(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        holds, params = super().request_finished(request, block_ids)
        return holds, params

    def truncate_for_prefill(self, request: Any) -> None:
        """vLLM marks the request's params, and then does not do it again."""
        self._truncate_request_for_prefill(request)


def without_marks(params: object) -> dict[str, Any]:
    """A client's params, less the notes that vLLM leaves for itself in them."""
    marks = "_p_side_truncated", "_remote_blocks_processed"
    given = params if isinstance(params, dict) else {}
    return {key: value for key, value in given.items() if key not in marks}


def skips_loads(request: Any) -> bool:
    """For prompt logprobs, vLLM computes a prompt whatever the connector says."""
    if hasattr(request, "skip_reading_external_kv"):  # From 0.34.
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def _then(tell: Callable[..., None]) -> Callable[..., Any]:
    def around(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        tell(*arguments, **options)
        return result

    return around
