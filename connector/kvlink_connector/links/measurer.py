"""Carries out a sidecar's orders to measure links, one at a time, on the link thread."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvlink_connector.links.table import READY, Link, LinkTable
from kvlink_connector.links.transport import Transport
from kvlink_connector.nixl.sampler import Steps
from kvlink_proto.v1.engine_pb2 import Measure, Measured


class Measurer:
    def __init__(
        self, table: Callable[[], AbstractContextManager[LinkTable]], transport: Transport
    ) -> None:
        self.orders: deque[Measure] = deque()  # For any thread to add to.
        self._table = table
        self._transport = transport
        self._running: tuple[Link, Steps[float]] | None = None  # For the first order.

    def advance(self) -> None:
        if self.orders and self._running is None:
            self._begin(self.orders[0])
        if self._running is None:
            return
        link, steps = self._running
        try:
            if steps.done():
                with self._table() as table:
                    table.on_measured(link, steps.result, time.monotonic())
                self._end("")
        except Exception as error:  # NIXL's errors share no base class.
            with self._table() as table:
                table.want_probe(link.key)
            self._end(str(error))

    def drop(self, link: Link | None = None) -> None:
        """Ends the measurement of that link, or of any."""
        if self._running and link in (None, self._running[0]):
            self._running[1].abandon()
            self._end("the link has closed")

    def _begin(self, order: Measure) -> None:
        with self._table() as table:
            link = table.find_ready(order.incarnation)
        if link is None:
            self._end("the link is not ready")
        elif not (link.remote and link.remote.caches):
            self._end("the prefiller has no KV memory to read")
        else:
            cache, sampler = link.remote.caches[0], self._transport.sampler
            self._running = link, sampler.measure(link.key, cache, lambda: link.state == READY)

    def _end(self, failure: str) -> None:
        order, self._running = self.orders.popleft(), None
        with self._table() as table:
            table.outbox.append(
                Measured(incarnation=order.incarnation, id=order.id, failure=failure)
            )
