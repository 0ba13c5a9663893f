"""What connectors and sidecars agree on about the loads that `kvlink loads` lists."""

SLOW_SECONDS = 1.0
MAX_TEXT_BYTES = 512


def clip(value: object, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Ids and causes quote clients, so they can be of any length, and need not be valid UTF-8."""
    encoded = str(value)[:most_bytes].encode(errors="backslashreplace")
    return encoded[:most_bytes].decode(errors="ignore")
