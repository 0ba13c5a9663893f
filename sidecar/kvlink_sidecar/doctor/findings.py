"""A finding is a fault or a piece of advice, with its cause and its remedy."""

from collections.abc import Collection, Iterable

from kvlink_proto.v1.admin_pb2 import Finding, Severity

NAMES_SHOWN = 10


def fault(check: str, cause: str, remedy: str) -> Finding:
    return Finding(severity=Severity.SEVERITY_FAULT, check=check, cause=cause, remedy=remedy)


def advice(check: str, cause: str, remedy: str) -> Finding:
    return Finding(severity=Severity.SEVERITY_ADVICE, check=check, cause=cause, remedy=remedy)


def pair_of(decoder: str, prefiller: str) -> str:
    return f"the pair {decoder!r} <- {prefiller!r}"


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + more


def once_each(found: Iterable[Finding], node: str) -> list[Finding]:
    """Drops repeats, as many nodes can see one fault. `node` found those that name no node."""
    unique: dict[tuple[int, str], Finding] = {}
    for finding in found:
        finding.node = finding.node or node
        unique.setdefault((finding.severity, finding.cause), finding)
    return list(unique.values())
