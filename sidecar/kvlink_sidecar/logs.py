"""One line an event, on standard error."""

import logging
import os
import sys
import time

from kvlink_sidecar.text import printable

REPEAT_AFTER = 30.0
MAX_REMEMBERED = 1024


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _QuietRepeats(logging.Filter):
    """Retries meet the same fault many times a minute, and one warning is enough."""

    def __init__(self) -> None:
        super().__init__()
        self._last_seen: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message, now = record.getMessage(), time.monotonic()
        if now < self._last_seen.get(message, now - REPEAT_AFTER) + REPEAT_AFTER:
            return False
        if len(self._last_seen) >= MAX_REMEMBERED:
            self._last_seen.clear()
        self._last_seen[message] = now
        return True


def set_up() -> None:
    handler = logging.StreamHandler(sys.stderr)
    clock = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "  # The journal has its own.
    handler.setFormatter(_OneLine(clock + "%(levelname)s %(message)s"))
    handler.addFilter(_QuietRepeats())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
