"""Says where the time of a slow load went."""

from kvlink_connector.wire.messages import Timing

_PHASES = {"link_wait": "waiting for the link", "read": "reading", "fence": "checking the lease"}


def explain(timing: Timing) -> str:
    spent = ", ".join(
        f"{(end - start) / 1e9:.2f} s {_PHASES[name]}" for name, start, end in timing.spans()
    )
    return f"{timing.seconds:.2f} s for {timing.bytes / 1e6:.1f} MB: {spent}"
