"""For install.sh: puts its options into the sidecar's config, and writes one for Prometheus.

Its arguments are the address, the seeds and the folder of certificates, each of which may be empty.
It changes nothing unless the sidecar could start with the result.
"""

import json
import os
import re
import shutil
import socket
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kvlink_proto import typed
from kvlink_proto.address import Address
from kvlink_sidecar.daemon import config, values
from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.text import printable
from kvlink_sidecar.tls import AUTHORITY, CERTIFICATE, KEY
from kvlink_sidecar.tls.credentials import Credentials

SAMPLES = Path(__file__).parents[1] / "deploy/prometheus"
PROMETHEUS = Path("/opt/kvlink/prometheus")

Changes = dict[str, str | list[str] | None]  # None removes a key.
T = TypeVar("T")


def configure(path: Path, address: str, seeds: str, certificates: str) -> config.Settings:
    before, tls_dir = config.load({}, {}, str(path)), path.parent / "tls"
    changes: Changes = {}
    if seeds:
        changes["join"] = list(map(str, _parse("--join", values.peer_addresses, seeds)))
    if certificates:
        Credentials(certificates)
        changes |= {"tls_dir": str(tls_dir), "insecure": None}
    if address:
        changes |= _listening(_parse("--address", values.peer_address, address), before)
        if before.loopback_only and not certificates:
            raise StartupError("--address needs --certs, as sidecars exchange keys to GPU memory")
    if not changes:
        return before
    text = edited(path.read_text(encoding="utf-8-sig"), changes)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent) as trial:
        print(text, end="", file=trial, flush=True)
        settings = config.load({}, {}, trial.name)
    if certificates:
        _copy_certificates(Path(certificates), tls_dir)
    path.write_text(text, encoding="utf-8")
    return settings


def edited(text: str, changes: Changes) -> str:
    """Keeps the comments and all other settings."""
    replaced = set(map(typed.bare, changes))
    kept = (part for part, keys in _statements(text) if not replaced & set(map(typed.bare, keys)))
    added = (f"{key} = {json.dumps(value)}" for key, value in changes.items() if value is not None)
    return "".join(f"{line}\n" for line in (*kept, *added))


def prometheus_config(settings: config.Settings) -> str:
    """The sample, with this node and its seeds as the places where Prometheus finds the rest."""
    own = settings.metrics_listen
    if own.wildcard:
        own = replace(own, host=(settings.advertise or settings.listen).host)
    places = dict.fromkeys([own, *(replace(seed, port=own.port) for seed in settings.join)])

    def urls(first: re.Match[str]) -> str:
        return "".join(f"{first[1]}{place}{first[2]}" for place in places)

    sample = (SAMPLES / "prometheus.yml").read_text()
    body = re.sub(r"(.*http://)gpu-1:7411(.*\n).*\n", urls, sample[sample.index("global:") :])
    return f"# systemd/install.sh replaces this file each time. To change it, take a copy.\n{body}"


def _parse(option: str, parse: Callable[[object], T], value: str) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise StartupError(f"bad value {value!r} for {option}: {error}") from None


def _listening(address: Address, before: config.Settings) -> Changes:
    changes: Changes = {"advertise": None}
    if address.ip:
        try:
            socket.create_server((address.host, 0), family=address.family).close()
        except OSError:
            raise StartupError(f"--address {address.host} is not one of this machine's") from None
    else:  # A machine's own name often resolves to loopback there.
        changes["advertise"], address = str(address), replace(address, host="0.0.0.0")
    changes["listen"] = str(address)
    metrics = before.metrics_listen
    if metrics == values.DEFAULT_METRICS_LISTEN or metrics.host == before.listen.host:
        changes["metrics_listen"] = str(replace(metrics, host=address.host))
    return changes


def _statements(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each comment or setting, with its key. A setting can take several lines."""
    lines = []
    for line in text.splitlines():
        lines.append(line)
        try:
            keys = list(tomllib.loads(statement := "\n".join(lines)))
        except tomllib.TOMLDecodeError:
            continue
        yield statement, keys
        lines = []


def _copy_certificates(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in AUTHORITY, KEY, CERTIFICATE:
        descriptor, temporary = tempfile.mkstemp(dir=target)  # Only its owner can read it.
        with open(descriptor, "wb") as file:
            file.write((source / name).read_bytes())
        shutil.chown(temporary, "kvlink")
        os.replace(temporary, target / name)


def main() -> None:
    try:
        settings = configure(config.DEFAULT_CONFIG, *sys.argv[1:])
    except (StartupError, OSError) as error:
        sys.exit(f"install.sh: {printable(str(error))}")
    PROMETHEUS.mkdir(exist_ok=True)
    (PROMETHEUS / "prometheus.yml").write_text(prometheus_config(settings))
    for rules in "alerts.yml", "scaling.yml":
        shutil.copyfile(SAMPLES / rules, PROMETHEUS / rules)


if __name__ == "__main__":
    main()
