import os

from kvlink_proto.address import Address
from kvlink_proto.v1.refusal_pb2 import RefusalCause

MAX_REASON_LENGTH = 500  # A reason may quote a peer.


class RefusalError(Exception):
    """Input that is turned away."""

    def __init__(self, cause: RefusalCause.ValueType, reason: str) -> None:
        self.cause, self.reason = cause, reason[:MAX_REASON_LENGTH]
        super().__init__(self.reason)


class StartupError(Exception):
    """Why the sidecar cannot start, in one line that is meant for the operator."""


def cannot_listen(flag: str, address: Address, error: Exception) -> StartupError:
    number = getattr(error, "errno", None) or 0
    reason = os.strerror(number) if number > 0 else str(error)
    return StartupError(f"cannot listen on {address} ({flag}): {reason}")
