"""Which releases can talk. Each side states a range of protocol versions, and they must overlap.

Within a version, releases only add fields, kinds of message, orders and calls. The previous release
ignores what it does not know, and passes on the unknown fields of a record.
"""

PROTOCOL_VERSION = 1
# When PROTOCOL_VERSION grows, this stays at least one behind, or no rolling upgrade could work.
OLDEST_PROTOCOL_VERSION = 1


def mismatch(oldest: int, newest: int) -> str | None:
    """Why a side that states this range is unusable here. An `oldest` of 0 means `newest`."""
    oldest = oldest or newest
    if oldest <= PROTOCOL_VERSION and newest >= OLDEST_PROTOCOL_VERSION:
        return None
    ours = _span(OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION)
    return f"speaks protocol {ours}, not {_span(oldest, newest)}"


def _span(oldest: int, newest: int) -> str:
    return str(newest) if oldest == newest else f"{oldest} to {newest}"
