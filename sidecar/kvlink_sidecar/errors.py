from kvlink_proto.v1.refusal_pb2 import RefusalCause

MAX_REASON_LENGTH = 500  # A reason may quote a peer.


class RefusalError(Exception):
    """Input that is turned away."""

    def __init__(self, cause: RefusalCause.ValueType, reason: str) -> None:
        self.cause, self.reason = cause, reason[:MAX_REASON_LENGTH]
        super().__init__(self.reason)


class StartupError(Exception):
    """Why the sidecar cannot start, in one line that is meant for the operator."""
