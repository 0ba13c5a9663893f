"""Counts and logs the input that is turned away."""

import logging
import time
from collections import Counter

from kvlink_proto import word
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.errors import MAX_REASON_LENGTH

log = logging.getLogger(__name__)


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
