"""What the protocol asks its caller to do."""

from dataclasses import dataclass

from kvlink_proto.v1.peer_pb2 import Gossip
from kvlink_proto.v1.refusal_pb2 import RefusalCause


@dataclass(frozen=True)
class Dial:
    stream: int
    address: str
    long_shot: bool = False  # At a node that is known to be gone, so a failure is no news.


@dataclass(frozen=True)
class Send:
    stream: int
    message: Gossip


@dataclass(frozen=True)
class Close:
    stream: int


@dataclass(frozen=True)
class Complain:
    """A refusal, by this node or of it, that an operator should hear of."""

    cause: RefusalCause.ValueType
    text: str


Action = Dial | Send | Close | Complain
