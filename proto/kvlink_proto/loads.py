"""What connectors and sidecars agree on about the loads that `kvlink loads` lists."""

SLOW_SECONDS = 1.0
MAX_TEXT_BYTES = 512


def clip(value: object) -> str:
    """Ids and causes quote clients, so they can be of any length, and need not be valid UTF-8."""
    encoded = str(value)[:MAX_TEXT_BYTES].encode(errors="backslashreplace")
    return encoded[:MAX_TEXT_BYTES].decode(errors="ignore")
