"""One line an event, on standard error."""

import json
import logging
import os
import sys
import time
from datetime import UTC, datetime

from kvlink_sidecar.text import printable

REPEAT_AFTER = 30.0
MAX_REMEMBERED = 1024
_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}  # Anything else is an error, 3.


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # A traceback can quote a peer too.


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Journal(logging.StreamHandler):  # type: ignore[type-arg]
    """The journal takes a line's priority from its first characters."""

    def format(self, record: logging.LogRecord) -> str:
        return f"<{_SYSLOG_PRIORITIES.get(record.levelno, 3)}>{super().format(record)}"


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


def set_up(log_format: str) -> None:
    stream = os.fstat(sys.stderr.fileno())
    journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    handler = _Journal(sys.stderr) if journal else logging.StreamHandler(sys.stderr)
    layout = "%(message)s" if journal else "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(_Json() if log_format == "json" else _OneLine(layout))
    handler.addFilter(_QuietRepeats())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
