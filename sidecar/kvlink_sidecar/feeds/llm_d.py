"""The file that the `file-discovery` plugin of llm-d's router watches."""

import asyncio
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from kvlink_proto.address import Address
from kvlink_sidecar.feeds.router import Router, RouterError, Turn
from kvlink_sidecar.feeds.serving.terms import REPLICA

RELOAD_ALLOWANCE = 1.0


class LlmD(Router):
    # Its proxy answers /health itself. It passes on /ping, which is vLLM's other name for that.
    health_paths = "/ping", "/health"

    def __init__(self, path: Path) -> None:
        self.name = f"llm-d's file {path}"
        self._path = path
        self._ips: dict[str, str] = {}
        self._content: tuple[list[dict[str, object]] | None, bytes] = None, b""  # Both forms.
        self._written: set[str] | None = None
        self._removed: dict[str, float] = {}

    def may_use(self, address: str) -> bool:
        return self._written is None or address in self._written or address in self._removed

    async def tell(self, turn: Turn) -> None:
        offered = {address: Address.parse(address) for address in sorted(turn.offered)}
        self._ips = {a: self._ips.get(a) or await _ipv4(offered[a].host) for a in offered}
        endpoints: list[dict[str, object]] = [
            {
                "name": f"{self._ips[address]}-{parsed.port}",
                "address": self._ips[address],
                "port": str(parsed.port),
                "labels": _labels(turn.verdicts[address].role),
            }
            for address, parsed in offered.items()
            if self._ips[address]
        ]
        if endpoints != self._content[0]:
            self._content = endpoints, json.dumps({"endpoints": endpoints}, indent=1).encode()
        try:
            self._write(self._content[1])
        except OSError as error:
            raise RouterError(str(error.strerror)) from None
        now = time.monotonic()
        self._removed |= dict.fromkeys((self._written or set()) - offered.keys(), now)
        self._removed = {a: at for a, at in self._removed.items() if now - at < RELOAD_ALLOWANCE}
        self._written = set(offered)
        if unusable := [address for address, ip in self._ips.items() if not ip]:
            raise RouterError(f"it takes only IPv4, and there is none for {', '.join(unusable)}")

    def _write(self, content: bytes) -> None:
        """By a rename, as the router would take half a file for the whole."""
        with suppress(FileNotFoundError):
            if self._path.read_bytes() == content:
                return
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(self._path)


def _labels(role: str) -> dict[str, str]:
    """In llm-d, a server that does both has no role."""
    return {} if role == REPLICA else {"llm-d.ai/role": role}


async def _ipv4(host: str) -> str:
    try:
        return await asyncio.to_thread(socket.gethostbyname, host)
    except OSError:
        return ""
