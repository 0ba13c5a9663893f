"""Keeps requests that wait for the connector out of vLLM's queue.

vLLM would look each of them up in its prefix cache in every step. They still count as waiting.
"""

from collections.abc import Iterable
from typing import Any

from vllm.v1.request import RequestStatus

from kvlink_connector.seam import hooks


class Parking:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._new: dict[str, Any] = {}  # By request id. vLLM is about to queue these.
        self._parked: dict[str, Any] = {}
        hooks.wrap(scheduler, "get_request_counts", self._count)

    def park(self, request: Any) -> None:
        self._new[request.request_id] = request

    def after_scheduling(self) -> None:
        """vLLM has scheduled those that may not use a connector's KV, whatever it was told."""
        if self._new:
            new = {id_: r for id_, r in self._new.items() if r.status == RequestStatus.WAITING}
            self._scheduler.waiting.remove_requests(new.values())
            if loading := getattr(self._scheduler, "async_kv_waiting", None):  # From 0.34.
                loading.remove_requests(new.values())
            self._scheduler.deferred_waiting.update(new.values())
            self._parked.update(new)
            self._new.clear()

    def resume(self, request_ids: Iterable[str], first: bool = False) -> None:
        for request_id in request_ids:
            if request := self.forget(request_id):
                if first:
                    self._scheduler.waiting.prepend_request(request)
                else:
                    self._scheduler._enqueue_waiting_request(request)

    def forget(self, request_id: str) -> Any:
        self._new.pop(request_id, None)
        return self._parked.pop(request_id, None)

    def _count(self, count: hooks.Method) -> tuple[int, int]:
        running, waiting = count()
        return running, waiting + len(self._parked)
