"""Short ways to write what nodes gossip. An engine's incarnation is its id, here."""

from kvlink_proto.v1.admin_pb2 import NODE_STATE_ALIVE
from kvlink_proto.v1.record_pb2 import (
    AGENT_STATE_PUBLISHED,
    ROLE_KV_BOTH,
    ROLE_KV_CONSUMER,
    ROLE_KV_PRODUCER,
    EngineEntry,
    Profile,
    Rank,
    Record,
    WorkerEntry,
)
from kvlink_sidecar.gossip.members import Member

PRODUCER = {"role": ROLE_KV_PRODUCER, "serves": True}
CONSUMER = {"role": ROLE_KV_CONSUMER, "reads": True}
BOTH = {"role": ROLE_KV_BOTH, "reads": True, "serves": True}


def profile(role=PRODUCER, **fields):
    return Profile(**{"pool": "default", "model": "m", "compatibility_hash": "h"} | role | fields)


def worker(payload_hash, engine_id="P", state=AGENT_STATE_PUBLISHED):
    return WorkerEntry(engine_id=engine_id, payload_hash=payload_hash, state=state)


def engine(engine_id, hashes, role=PRODUCER, **fields):
    ranks = [Rank(tp_rank=rank, payload_hash=value) for rank, value in enumerate(hashes)]
    return EngineEntry(
        engine_id=engine_id, incarnation=engine_id, ranks=ranks, profile=profile(role), **fields
    )


def node(name, workers=(), engines=(), state=NODE_STATE_ALIVE):
    return Member(Record(node=name, workers=workers, engines=engines), state)


def node_with(engine_id, role=PRODUCER, state=NODE_STATE_ALIVE, **fields):
    """A node with one whole engine."""
    own = engine_id.encode()
    return node(
        engine_id, [worker(own, engine_id)], [engine(engine_id, [own], role, **fields)], state
    )
