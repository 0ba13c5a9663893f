"""How a scheduler lists its engine: one incarnation for each set of its ranks' payloads."""

import hashlib
import threading
from collections.abc import Callable, Mapping

from kvlink_connector.logs import log
from kvlink_connector.settings import Settings
from kvlink_connector.sidecar.client import LOOK_INTERVAL, SidecarClient
from kvlink_connector.wire.messages import Published
from kvlink_proto.pairing import RANKS_DIFFER, as_one_engine
from kvlink_proto.v1.engine_pb2 import AttachResponse, Event, Lease, SchedulerState
from kvlink_proto.v1.record_pb2 import EngineEntry, Halt, Profile, Rank

# For decoders whose sidecar was away when an incarnation ended.
FORMER_LISTED = 8

ByRanks = Mapping[tuple[int, int], Published]


class EngineListing:
    def __init__(
        self,
        engine_id: str,
        model: str,
        client: SidecarClient,
        settings: Settings,
        *warnings: str,
        dp_rank: int,
        api: Mapping[str, str],
    ) -> None:
        scheme, address = settings.api(dp_rank)
        self._names = self.entry = EngineEntry(
            engine_id=engine_id,
            http_address=address,
            scheme=scheme,
            served_model=model,
            stock_peers=settings.stock_peers,
            api=api,
        )
        self.ranks: ByRanks = {}
        self._client = client
        self._timeout = settings.startup_timeout
        self._warnings: list[str] = []
        for warning in *settings.warnings, *warnings:
            self.warn(warning)
        self._draining = False
        self._halt = Halt.HALT_UNSPECIFIED
        self._started, self._closed = threading.Event(), threading.Event()

    @property
    def weights_differ(self) -> bool:
        return len({Profile.FromString(rank.profile).weights for rank in self.ranks.values()}) > 1

    def warn(self, warning: str) -> None:
        """In the log, and in `kvlink doctor` once the state has been sent."""
        log.warning("KVLink: %s", warning)
        self._warnings.append(warning)

    def next_entry(self, by_ranks: ByRanks) -> EngineEntry | None:
        """None if the payloads are as listed."""
        ranks = [
            Rank(pp_rank=pp_rank, tp_rank=tp_rank, payload_hash=published.payload_hash)
            for (pp_rank, tp_rank), published in sorted(by_ranks.items())
        ]
        incarnation = hashlib.sha256(b"".join(r.payload_hash for r in ranks)).hexdigest()[:32]
        if incarnation == self.entry.incarnation:
            return None
        former = [self.entry.incarnation, *self.entry.replaces] if self.ranks else []
        self.ranks = by_ranks
        profiles = [Profile.FromString(by_ranks[rank].profile) for rank in sorted(by_ranks)]
        profile = as_one_engine(profiles)[0]
        if profile.weights_error == RANKS_DIFFER:
            log.warning("KVLink: no KV will cross while the weights are unknown: %s", RANKS_DIFFER)
        entry = EngineEntry(
            incarnation=incarnation, profile=profile, ranks=ranks, replaces=former[:FORMER_LISTED]
        )
        entry.MergeFrom(self._names)
        return entry

    def attach(self) -> None:
        """Waits for the engine's links. vLLM comes here again after a sleep."""
        self._started.clear()
        self._client.attach(self._timeout)
        if not self._started.wait(self._timeout):
            log.warning("KVLink: starting with links still connecting after %g s", self._timeout)
            self._started.set()

    def watch_halts(self, read: Callable[[], Halt.ValueType]) -> None:
        """vLLM tells a connector of neither a pause nor a SIGTERM, and may then make no step."""

        def watch() -> None:
            while not self._closed.wait(LOOK_INTERVAL):
                if (halt := read()) != self._halt:
                    self._halt = halt
                    self._client.resend_state()

        if self.entry.http_address:
            threading.Thread(target=watch, name="kvlink-halts", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def state(self, leases: list[Lease]) -> Event:
        state = SchedulerState(engine=self.entry, leases=leases, warnings=self._warnings)
        state.says_farewell = True
        state.engine.draining, state.engine.halt = self._draining, self._halt
        if not self._started.is_set():
            state.warm_up_seconds = self._timeout
        return Event(scheduler=state)

    def on_order(self, order: AttachResponse) -> None:
        if order.HasField("drain"):
            self._draining = order.drain
            self._client.resend_state()
        elif order.warm and order.warm == self.entry.incarnation:
            self._started.set()
