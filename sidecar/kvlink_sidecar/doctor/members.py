"""Checks of the nodes that have stopped or died. Sans-IO."""

from collections.abc import Collection, Iterator

from kvlink_proto.v1.admin_pb2 import Finding
from kvlink_sidecar.doctor.findings import fault, some_of
from kvlink_sidecar.observe.absence import Absence


def of_absent(absence: Absence, answering: Collection[str] = ()) -> Iterator[Finding]:
    """`answering` are those of `absence.apis()` that take a connection."""
    for name, engine_ids in sorted(absence.stopped(answering).items()):
        yield fault(
            "stopped",
            f"the sidecar of node {name!r} was stopped, and left these engines running: "
            f"{some_of(engine_ids)}. They get no new links, and cannot be drained",
            "start it there, with `systemctl start kvlink-sidecar`",
        )
    if lost := absence.lost(answering):
        yield fault(
            "nodes",
            f"these nodes have died or are cut off: {some_of(lost)}",
            "run `kvlink doctor` there; one that is gone for good is forgotten after an hour",
        )
