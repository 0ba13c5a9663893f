"""What passes between vLLM's API process and its engine core, where a connector has no hook.

Requests get their `Place` on the way in, and the output of a list's first prompt is held back on
the way out. An id that is in use gets an alias while it is in the core: vLLM would assert on it,
and a lease or an aborted read keeps an id in use after the API has answered.
"""

import itertools
import secrets
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput

from kvlink_connector.hold.sequences import Sequences
from kvlink_connector.identity.place import read_place
from kvlink_connector.seam import hooks

_BLANK = EngineCoreOutput("", [])  # The API skips an output whose request it does not know.


class Api:
    def __init__(self, core: Any, scheduler: Any, sequences: Sequences) -> None:
        self._core, self._scheduler, self._sequences = core, scheduler, sequences
        self._held_back: dict[str, tuple[int, Any]] = {}  # By request id, a client and a batch.
        self._mark = f"-again-{secrets.token_hex(4)}-"  # Between an id and its alias's number.
        self._numbers = itertools.count()
        self._has_aliases = False
        self._aliased: dict[str, list[str]] = {}  # By given id. Some may have ended.
        if hasattr(core, "output_queue"):  # A core in its caller's process serves no API.
            self._put = core.output_queue.put
            hooks.wrap(core.output_queue, "put", self._on_outputs)
            hooks.wrap(core, "preprocess_add_request", self._on_sighted)
            hooks.wrap(core, "add_request", self._on_added)
            hooks.wrap(core, "abort_requests", self._on_aborted)

    def send_due(self) -> None:
        for request_id, params in self._sequences.take_due():
            client, batch = self._held_back.pop(request_id)
            batch.outputs[-1].kv_transfer_params = params
            self._send(client, batch)

    def _on_sighted(self, preprocess: hooks.Method, given: Any) -> Any:
        request, wave = preprocess(given)
        if request.kv_transfer_params:
            balanced = getattr(self._core, "publish_dp_lb_stats", False)
            request.kvlink_place = read_place(
                *(request.request_id, given.external_req_id or ""),
                one_answer=request.sampling_params.output_kind == RequestOutputKind.FINAL_ONLY,
                scattered=balanced and given.data_parallel_rank is None,
                sender=f"{request.client_index}/",
            )
            self._sequences.on_sighted(request.kvlink_place, time.monotonic())
        return request, wave

    def _on_added(self, add: hooks.Method, request: Any, *arguments: Any, **options: Any) -> Any:
        ids = [request.request_id, *self._aliases({request.request_id})]
        namesakes = [found for each in ids if (found := self._scheduler.requests.get(each))]
        streams = [r for r in namesakes if r.streaming_queue is not None and not r.is_finished()]
        if streams:  # Streamed input comes in parts, all under one id.
            request.request_id = streams[0].request_id
        # The workers hear of a finished request in the next step, and would take it for this one.
        elif namesakes or request.request_id in self._scheduler.finished_req_ids:
            request.kvlink_alias_of = request.request_id
            request.request_id += f"{self._mark}{next(self._numbers)}"
            self._has_aliases = True
            self._note_alias(request.kvlink_alias_of, request.request_id)
        return add(request, *arguments, **options)

    def _on_aborted(self, abort: hooks.Method, request_ids: Iterable[str]) -> Any:
        request_ids = [*request_ids]
        request_ids += self._aliases({*request_ids})
        self._sequences.on_aborted(request_ids)
        return abort(request_ids)

    def _on_outputs(self, put: hooks.Method, item: Any, *arguments: Any, **options: Any) -> None:
        """vLLM's other threads come here too, but only a step's outputs have params."""
        if not isinstance(item, tuple):
            put(item, *arguments, **options)
            return
        client, batch = item
        offers = [(at, each) for at, each in enumerate(batch.outputs) if each.kv_transfer_params]
        for at, output in offers:
            if self._sequences.holds_back(output.request_id, output.kv_transfer_params):
                # From 0.36 a batch has the logprobs of its outputs, by their positions.
                outputs, batch.outputs[at] = [*[_BLANK] * at, output], _BLANK
                later = replace(
                    batch, outputs=outputs, scheduler_stats=None, finished_requests=None
                )
                self._held_back[output.request_id] = client, later
        self._send(client, batch)
        if offers:
            self.send_due()

    def _send(self, client: int, batch: Any) -> None:
        if self._has_aliases:
            for output in batch.outputs:
                output.request_id = self._given_id(output.request_id)
            if finished := batch.finished_requests:
                batch.finished_requests = {*map(self._given_id, finished)}
        self._put((client, batch))

    def _note_alias(self, given_id: str, alias: str) -> None:
        if len(self._aliased) > 2 * len(self._scheduler.requests):
            self._aliased = {id_: live for id_ in self._aliased if (live := self._aliases({id_}))}
        self._aliased[given_id] = [*self._aliases({given_id}), alias]

    def _aliases(self, ids: set[str]) -> list[str]:
        aliases = (alias for given_id in ids for alias in self._aliased.get(given_id, ()))
        return [alias for alias in aliases if alias in self._scheduler.requests]

    def _given_id(self, request_id: str) -> str:
        return request_id.partition(self._mark)[0]
