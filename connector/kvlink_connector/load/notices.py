"""What a decoder's rank tells prefillers of their leases: its claims, and its finished reads."""

from collections.abc import Callable

import msgspec

from kvlink_connector.links.table import Link, Wait
from kvlink_connector.links.thread import Links
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.messages import Renew
from kvlink_connector.wire.source import Attempt
from kvlink_proto.v1.engine_pb2 import Event


class Notices:
    def __init__(
        self, agent: Agent, links: Links, sidecar: Outlet, on_failure: Callable[[], None]
    ) -> None:
        self.giving_back: dict[Wait, Attempt] = {}
        self._agent, self._links, self._sidecar = agent, links, sidecar
        self._on_failure = on_failure

    def renew(self, key: str, renewal: Renew) -> None:
        """Claims go over NIXL, and through the sidecars only where that will not do."""
        if not self._notify(key, lambda _: msgspec.msgpack.encode(renewal)):
            for claim in renewal.notices(key):
                self._sidecar.send(Event(notice=claim))

    def done(self, attempt: Attempt, link: Link) -> None:
        assert link.remote is not None
        self._send(link, attempt.done(link.remote.senders))

    def give_back(self, attempt: Attempt, now: float) -> None:
        """Frees a lease with no read. Where no ledger keeps it, this waits for the link."""
        if not self._notify(attempt.source.peer.key, attempt.done) and not attempt.source.proof:
            self.giving_back[self._links.wait_for(attempt.source.peer, now)] = attempt

    def advance(self) -> None:
        for wait in [wait for wait in self.giving_back if wait.over]:
            self._notify(wait.peer.key, self.giving_back.pop(wait).done)

    def _notify(self, key: str, notification: Callable[[int], bytes]) -> bool:
        """`notification` takes the number of this engine's ranks that send it."""
        if (link := self._links.pin(key)) is None:
            return False
        assert link.remote is not None
        sent = self._send(link, notification(link.remote.senders))
        self._links.unpin(link)
        return sent

    def _send(self, link: Link, notification: bytes) -> bool:
        assert link.remote is not None
        sent = True
        for table in link.remote.tables:
            try:
                self._agent.notify(table.agent, notification)
            except ConnectionError:
                self._on_failure()
                self._links.probe(link.key)
                sent = False
        return sent
