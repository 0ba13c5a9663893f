"""Checks of the sidecar itself: its settings, its certificates, its refusals and its machine."""

import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from kvlink_proto.transports import active_rdma_ports
from kvlink_proto.v1.admin_pb2 import Finding
from kvlink_sidecar.doctor.findings import NAMES_SHOWN, advice, fault
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.tls.credentials import Credentials

RECENT = 60.0
# Refusals that no other check may show.
_REMEDIES = {
    "cluster": "give that node the same --cluster, or correct its --join",
    "message_size": "see the limits in docs/security.md",
    "node_name": "give each node its own --node-name",
    "protocol": "upgrade one release at a time, as docs/migration.md describes",
    "members": "split the fleet with --cluster",
    "payload_size": "see the limits in docs/security.md",
    "record_size": "see the limits in docs/security.md",
    "user": "run the machine's sidecars as one user, or give them certificates with --tls-dir",
}


def of_settings(warnings: Iterable[str]) -> Iterator[Finding]:
    for warning in warnings:
        yield advice("settings", warning, "correct it, and restart the sidecar")


def of_certificates(credentials: Credentials | None, days: float) -> Iterator[Finding]:
    if credentials is None:
        return
    if credentials.rejection:
        cause = f"the sidecar could not start again with its files: {credentials.rejection}"
        yield fault("certificate", cause, "correct the file; the former ones are still in use")
    remedies = {
        "node": "renew it; the sidecar takes up new files by itself",
        "ca": "replace the CA, as docs/security.md describes",
    }
    for which, expiry in credentials.expiry.items():
        if (left := expiry - datetime.now(UTC)) < timedelta(days):
            owner = "this node's" if which == "node" else "the CA's"
            verb = "expires" if left > timedelta() else "expired"
            cause = f"{owner} certificate {verb} at {expiry:%F %T} UTC"
            yield fault("certificate", cause, remedies[which])


def of_refusals(refusals: Refusals, apart_from: set[str]) -> Iterator[Finding]:
    for cause, (at, text) in refusals.latest.items():
        if cause in _REMEDIES.keys() - apart_from and time.monotonic() - at < RECENT:
            yield fault(cause, f"a refusal {text}", _REMEDIES[cause])


def shut_out(credentials: Credentials | None, name: str) -> list[Finding]:
    """The fault if some node keeps failing the TLS handshake with this node, `name`."""
    if credentials is None or not (callers := credentials.callers).failing:
        return []
    who = ", ".join(callers.hosts[:NAMES_SHOWN]) or "some node"
    cause = (
        f"{who} keeps failing the TLS handshake with node {name!r}, and so cannot join: "
        "it has another CA, an expired certificate, or no TLS"
    )
    return [fault("shut_out", cause, "run `kvlink doctor` there, which says which")]


def rdma_device() -> str:
    return next((port.parents[1].name for port in active_rdma_ports()), "")
