"""All that a fleet with stock engines needs. The rest of the connector knows only `Stock`."""

from collections.abc import Callable, Mapping
from typing import Any

from kvlink_connector.links.table import LookUp
from kvlink_connector.links.thread import Links
from kvlink_connector.stock import params as stock_params
from kvlink_connector.stock.side_channel import Dialler, Listener
from kvlink_connector.wire.messages import Done, Renew
from kvlink_connector.wire.params import KEY
from kvlink_connector.wire.source import Source

_GENERATION = "remote_registration_generation"


class Stock:
    """Unless stock engines are `allowed`, it recognises nothing of theirs and opens no port."""

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._generation = 0
        self._listener: Listener | None = None
        self._dialler = Dialler()

    # For a prefiller.

    def serve(self, host: str, port: int, payloads: Mapping[tuple[int, int], bytes]) -> None:
        self._generation += 1
        if self.allowed:
            self._listener = self._listener or Listener(host, port)
            self._listener.serve(payloads)

    def stamp(self, params: dict[str, Any]) -> None:
        """Has stock decoders link anew when the payloads have changed."""
        if _GENERATION in params:
            params[_GENERATION] = self._generation

    def read_notification(self, raw: bytes, lease_of: Callable[[str], str]) -> Done | Renew | None:
        return stock_params.read_notification(raw, lease_of) if self.allowed else None

    # For a decoder.

    def read_params(self, params: Mapping[str, Any]) -> Source | None:
        return stock_params.read_params(params) if self.allowed and KEY not in params else None

    def look_up(self, lookup: LookUp, links: Links) -> bool:
        """Returns whether it is a stock engine. No sidecar knows one, so the worker asks it."""
        if isinstance(lookup.peer, stock_params.StockPeer):
            self._dialler.dial(lookup.peer, lookup.deadline, links)
            return True
        return False

    def takes_heartbeats(self, key: str) -> bool:
        return key.startswith(stock_params.KEY_PREFIX)

    def close(self) -> None:
        self._dialler.stop()
        if self._listener:
            self._listener.stop()
