"""One line an event, on standard error."""

import atexit
import json
import logging
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from kvlink_sidecar.text import printable

REPEAT_AFTER = 30.0
MAX_REMEMBERED = 1024
MAX_UNWRITTEN = 10_000
EXIT_PATIENCE = 0.5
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


class _Spool:
    """Standard error, written by a thread. While nobody reads it, the newest lines are dropped."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str] = queue.Queue(MAX_UNWRITTEN)
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()
        atexit.register(self._finish)

    def write(self, line: str) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def _run(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):  # Not through `sys.stderr`, whose lock the exit would wait for.
                os.write(sys.stderr.fileno(), line.encode(errors="backslashreplace"))

    def _finish(self) -> None:
        self.write("")
        self._thread.join(EXIT_PATIENCE)


def set_up(log_format: str, never_wait: bool = False) -> None:
    stream = os.fstat(sys.stderr.fileno())
    journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    sink = _Spool() if never_wait else sys.stderr
    handler = _Journal(sink) if journal else logging.StreamHandler(sink)
    layout = "%(message)s" if journal else "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(_Json() if log_format == "json" else _OneLine(layout))
    handler.addFilter(_QuietRepeats())
    # With no descriptor left, gRPC puts raw bytes in a dial's error and logs a traceback for them.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not str(record.msg).startswith("Invalid encoding")
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
