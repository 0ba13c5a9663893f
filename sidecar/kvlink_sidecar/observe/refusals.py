"""Input that is turned away: one exception for it, and one place that counts and logs it."""

import logging
import time
from collections import Counter

from kvlink_proto import word
from kvlink_proto.v1.refusal_pb2 import RefusalCause

log = logging.getLogger(__name__)

MAX_REASON_LENGTH = 500  # A reason may quote a peer.


class RefusalError(Exception):
    def __init__(self, cause: RefusalCause.ValueType, reason: str) -> None:
        self.cause, self.reason = cause, reason[:MAX_REASON_LENGTH]
        super().__init__(self.reason)


class Refusals:
    def __init__(self) -> None:
        self.counts = Counter({_label(cause): 0 for cause in RefusalCause.values() if cause})
        self.latest: dict[str, tuple[float, str]] = {}  # By cause: when, and the text.

    def note(self, cause: RefusalCause.ValueType, text: str) -> None:
        self.counts[_label(cause)] += 1
        text = text[: 2 * MAX_REASON_LENGTH]
        self.latest[_label(cause)] = time.monotonic(), text
        log.warning("refusal (%s): %s", _label(cause), text)


def _label(cause: RefusalCause.ValueType) -> str:
    return word(RefusalCause.DESCRIPTOR, cause) or "unknown"
