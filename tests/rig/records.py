"""Short ways to write what nodes gossip. An engine's incarnation is its id, here."""

import hashlib

from kvlink_proto.v1.admin_pb2 import NODE_STATE_ALIVE
from kvlink_proto.v1.record_pb2 import (
    AGENT_STATE_PUBLISHED,
    ROLE_KV_BOTH,
    ROLE_KV_CONSUMER,
    ROLE_KV_PRODUCER,
    ROLE_REPLICA,
    EngineEntry,
    Profile,
    Rank,
    Record,
    WorkerEntry,
)
from kvlink_sidecar.core.directory import Directory
from kvlink_sidecar.core.gossip.members import Member

PRODUCER = {"role": ROLE_KV_PRODUCER, "serves": True}
CONSUMER = {"role": ROLE_KV_CONSUMER, "reads": True}
BOTH = {"role": ROLE_KV_BOTH, "reads": True, "serves": True}
REPLICA = {"role": ROLE_REPLICA, "fetches": True, "prefix_scheme": "s"}
# What a connector says of itself in its first batch.
GREETING = {"protocol_version": 1, "answers_roll_calls": True}
LARGE_MODEL = {
    "model": "meta-llama/Llama-3.3-70B-Instruct",
    "weights": f"hash:{'0' * 32}",
    "weights_name": f"name:meta-llama/Llama-3.3-70B-Instruct@{'0' * 40}",
    "layout_hash": "0" * 64,
    "traits": {f"a_trait_of_kv_{number}": "its value" for number in range(10)},
}


def profile(role=PRODUCER, **fields):
    """Unless weights are given, each model's name has its own."""
    given = {"pool": "default", "model": "m", "layout_hash": "h"} | role | fields
    return Profile(**{"weights": f"hash:{given['model']}"} | given)


def worker(payload_hash, engine_id="P", name="", state=AGENT_STATE_PUBLISHED):
    return WorkerEntry(agent_name=name, engine_id=engine_id, payload_hash=payload_hash, state=state)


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


def join(members):
    directory = Directory()
    directory.update({member.record.node: member for member in members})
    return directory


def gpu_node(name, life=0, size=8):
    """The workers and the engine of a node with one large prefiller, at their real sizes."""

    def digest(what):
        return hashlib.sha256(f"{name}/{life}/{what}".encode())

    engine_id = digest("id").hexdigest()[:36]
    workers = [
        worker(digest(rank).digest(), engine_id, f"{name}/{engine_id}/pp0-tp{rank}/{life:012}")
        for rank in range(size)
    ]
    entry = engine(engine_id, [entry.payload_hash for entry in workers])
    entry.incarnation = digest("incarnation").hexdigest()[:32]
    entry.profile.CopyFrom(profile(**LARGE_MODEL))
    return workers, [entry]
