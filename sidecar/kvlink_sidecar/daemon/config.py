"""The sidecar's settings: a flag wins over a KVLINK_* variable, which wins over the TOML file."""

import os
import socket
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvlink_proto import DEFAULT_SOCKET, typed
from kvlink_proto.address import Address
from kvlink_sidecar.daemon import hints, values
from kvlink_sidecar.errors import StartupError

DEFAULT_CONFIG = Path("/etc/kvlink/sidecar.toml")


@dataclass(frozen=True)
class Settings:
    socket: str = DEFAULT_SOCKET
    listen: Address = values.DEFAULT_LISTEN
    advertise: Address | None = None
    join: tuple[Address, ...] = ()
    metrics_listen: Address = values.DEFAULT_METRICS_LISTEN
    node_name: str = field(default_factory=lambda: socket.gethostname())
    cluster: str = "default"
    tls_dir: str | None = None
    insecure: bool = False
    max_links: int = 64
    agent_backends: tuple[str, ...] = ()
    agent_threads: int | None = None  # Unused, but stored config files have it.
    agent_progress_delay: float = 0.1
    log_format: str = "text"
    warnings: tuple[str, ...] = ()  # For the log and for `kvlink doctor`.

    @property
    def loopback_only(self) -> bool:
        return not self.tls_dir and not self.insecure


@dataclass(frozen=True)
class Setting:
    key: str
    parse: Callable[[object], Any]
    metavar: str | None  # None for a switch.
    help: str
    repeatable: bool = False

    @property
    def flag(self) -> str:
        return hints.flag(self.key)

    @property
    def variable(self) -> str:
        return hints.variable(self.key)


SETTINGS = {
    setting.key: setting
    for setting in (
        Setting("socket", values.socket_path, "PATH", "Socket for vLLM and the kvlink tool."),
        Setting("listen", values.listen_address, "HOST:PORT", "Where to listen for peers."),
        Setting("advertise", values.advertised_address, "HOST:PORT", "Where peers dial it."),
        Setting("join", values.peer_addresses, "HOST:PORT", "A seed. Repeatable.", True),
        Setting("metrics_listen", values.metrics_address, "HOST:PORT", "Metrics and health."),
        Setting("node_name", values.name, "NAME", "Unique in the cluster."),
        Setting("cluster", values.name, "NAME", "Only nodes of one cluster talk."),
        Setting("tls_dir", values.path, "DIR", "Holds ca.crt, tls.crt and tls.key."),
        Setting("insecure", values.boolean, None, "Allow plaintext beyond loopback."),
        Setting("max_links", values.count, "N", "Remote engines linked ahead, per worker."),
        Setting("agent_backends", values.backends, "NAMES", "NIXL backends, comma-separated."),
        Setting("agent_threads", values.count, "N", "Has no effect."),
        Setting("agent_progress_delay", values.delay, "DURATION", "Longest sleep; 0 spins."),
        Setting("log_format", values.log_format, "FORMAT", "text or json."),
    )
}
_BY_BARE_NAME = {typed.bare(key): key for key in SETTINGS}


def load(flags: Mapping[str, object], environ: Mapping[str, str], config: str | None) -> Settings:
    """`flags` holds only those that were given."""
    chosen, sources = {}, {}
    for setting, source, value in _given(flags, environ, config or environ.get("KVLINK_CONFIG")):
        try:
            chosen[setting.key] = setting.parse(value)
            sources[setting.key] = source
        except ValueError as error:
            raise StartupError(f"bad value {value!r} for {source}: {error}") from None
    warnings = list(hints.stray_variables(environ, SETTINGS))
    for key in sorted(chosen.keys() & {"socket", "tls_dir"}):
        if not os.path.isabs(chosen[key]) and sources[key] != SETTINGS[key].flag:
            whole = os.path.abspath(chosen[key])
            warnings.append(f"{sources[key]} is a relative path, which here means {whole!r}")
    settings = Settings(**chosen, warnings=tuple(warnings))
    _check_together(settings)
    return replace(settings, socket=os.path.abspath(settings.socket))


def _given(
    flags: Mapping[str, object], environ: Mapping[str, str], config: str | None
) -> Iterator[tuple[Setting, str, object]]:
    """Every value that was given, with where it came from, weakest first."""
    if config or DEFAULT_CONFIG.exists():
        yield from _read_file(Path(typed.path(config)) if config else DEFAULT_CONFIG)
    for setting in SETTINGS.values():
        if environ.get(setting.variable):
            yield setting, setting.variable, environ[setting.variable]
    for key, value in flags.items():
        yield SETTINGS[key], SETTINGS[key].flag, value


def _read_file(path: Path) -> Iterator[tuple[Setting, str, object]]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    seen = set()
    for spelled, value in table.items():
        key = _BY_BARE_NAME.get(typed.bare(spelled))
        if key is None:
            is_table = isinstance(value, dict)
            hint = "use no [tables]" if is_table else hints.hint(spelled, SETTINGS, str)
            raise StartupError(f"unknown key {spelled!r} in {path}; {hint}")
        if key in seen:
            raise StartupError(f"{key} is set twice in {path}")
        seen.add(key)
        yield SETTINGS[key], f"{spelled} in {path}", value


def _check_together(settings: Settings) -> None:
    if settings.tls_dir and settings.insecure:
        raise StartupError("--tls-dir and --insecure contradict each other: choose one")
    if settings.loopback_only:
        # A seed's name is judged by the addresses that it resolves to.
        numeric_seeds = [seed for seed in settings.join if seed.ip]
        for address in (settings.listen, settings.advertise, *numeric_seeds):
            if address and not address.loopback:
                raise StartupError(
                    f"{address} is beyond loopback, and payloads are keys to GPU memory: "
                    "set --tls-dir, or --insecure on a network that you trust"
                )
    if settings.listen.wildcard and not settings.advertise:
        raise StartupError(f"peers cannot dial {settings.listen}: set --advertise as well")
