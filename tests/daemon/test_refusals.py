"""Junk, limits and versions, against a real sidecar. After each refusal it must serve as before."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from kvlink_proto.channels import CHANNEL_OPTIONS, socket_channel
from kvlink_proto.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    Event,
    SchedulerState,
    WorkerState,
)
from kvlink_proto.v1.peer_pb2 import Digest, Gossip, GossipRequest, GossipResponse, Hello, Update
from kvlink_proto.v1.record_pb2 import Record, WorkerEntry
from kvlink_sidecar.core import limits
from rig.fleet import Fleet
from rig.records import GREETING, engine
from rig.waiting import wait_equal, wait_for

REFUSALS = "kvlink_refusals_total"
PEER, ATTACH = "/kvlink_proto.v1.PeerService/", "/kvlink_proto.v1.EngineService/Attach"
IN_CLUSTER = [("kvlink-cluster-bin", b"default")]
JUNK, FUTURE_FIELD = b"\xff\xff\xff", b"\xc2\x3e\x06future"
HUGE = bytes(limits.MAX_PEER_MESSAGE_BYTES + 1)


@pytest.fixture(scope="module")
def node():
    with Fleet() as fleet:
        yield fleet.sidecar("node")


def record(name="guest", **fields):
    """Its address is one that a sidecar cannot parse, so nothing is ever dialled."""
    usual = {"node": name, "address": "nowhere", "metrics_address": "nowhere"}
    return Record(**usual | {"generation": 1, "version": 1} | fields)


def gossip(**kind):
    return GossipRequest(gossip=Gossip(**kind)).SerializeToString()


def hello(**fields):
    usual = {"protocol_version": 1, "cluster": "default", "record": record()}
    return gossip(hello=Hello(**usual | fields))


def attach(*events, **fields):
    usual = GREETING | {"session": "session", "events": events}
    return AttachRequest(**usual | fields).SerializeToString()


@contextmanager
def stream(node, method, *messages, metadata=IN_CLUSTER):
    """It stays open after its messages, as a real caller's does."""
    outbox, local = queue.Queue(), method == ATTACH
    for message in messages:
        outbox.put(message)
    opened = socket_channel(node.socket) if local else None
    with opened or grpc.insecure_channel(node.address, CHANNEL_OPTIONS) as channel:
        try:
            call = channel.stream_stream(method)(iter(outbox.get, None), 60, metadata)
            yield call  # gRPC cancels a call that nothing refers to.
        finally:
            outbox.put(None)


def reason_for_refusing(node, method, *messages, **options):
    with stream(node, method, *messages, **options) as call:
        try:
            *_, last = call
        except grpc.RpcError as error:
            return error.details()
    return GossipResponse.FromString(last).gossip.refused.reason


@contextmanager
def refusal(node, cause, text):
    before = node.metric(REFUSALS, cause=cause)
    yield
    wait_equal(lambda: node.metric(REFUSALS, cause=cause), before + 1)
    assert any(f"({cause})" in line and text in line for line in node.process.log.splitlines())
    with stream(node, PEER + "Gossip", hello()) as call:
        assert GossipResponse.FromString(next(call)).gossip.hello.record.node == "node"
    with stream(node, ATTACH, attach()) as call:
        assert AttachResponse.FromString(next(call)).welcome == "node"


LARGE_RECORD = record("large", workers=[WorkerEntry(agent_name="x" * limits.MAX_RECORD_BYTES)])
LARGE_PAYLOAD = Event(worker=WorkerState(payload=bytes(limits.MAX_PAYLOAD_BYTES + 1)))
MANY_RANKS = Event(scheduler=SchedulerState(engine=engine("P", [bytes(32)] * 10_000)))
CASES = {
    "junk first": ("Gossip", [JUNK], "junk", "cannot be decoded"),
    "junk later": ("Gossip", [hello(), JUNK], "junk", "cannot be decoded"),
    "no hello": ("Gossip", [gossip(digest=Digest())], "junk", "began with no hello"),
    "no name": ("Gossip", [hello(record=record(""))], "junk", "no usable name"),
    "long name": ("Gossip", [hello(record=record("x" * 254))], "junk", "no usable name"),
    "last generation": (
        *("Gossip", [hello(record=record("node", generation=(1 << 64) - 1))]),
        *("junk", "or generation"),
    ),
    "junk notices": ("Notify", [JUNK], "junk", "cannot be decoded"),
    "junk fetch": ("FetchPayloads", [JUNK], "junk", "cannot be decoded"),
    "huge gossip": ("Gossip", [hello(), HUGE], "message_size", "the limit is 4194304"),
    "huge notices": ("Notify", [HUGE], "message_size", "the limit is 4194304"),
    "large record": ("Gossip", [hello(record=LARGE_RECORD)], "record_size", "limit is 524288"),
    "cluster": ("Gossip", [hello(cluster="a\nb")], "cluster", r"'default', not 'a\nb'"),
    "version": ("Gossip", [hello(protocol_version=7)], "protocol", "speaks protocol 1, not 7"),
    "same name": ("Gossip", [hello(record=record("node"))], "node_name", "both named 'node'"),
    "engine's junk": (ATTACH, [attach(), JUNK], "junk", "cannot be decoded"),
    "engine's version": (ATTACH, [attach(protocol_version=9)], "protocol", "protocol 1, not 9"),
    "payload first": (ATTACH, [attach(LARGE_PAYLOAD)], "payload_size", "the limit is 2097152"),
    "payload later": (ATTACH, [attach(), attach(LARGE_PAYLOAD)], "payload_size", "is 2097152"),
    "many ranks": (ATTACH, [attach(MANY_RANKS)], "record_size", "bytes of its record"),
    "long engine id": (
        *(ATTACH, [attach(Event(worker=WorkerState(engine_id="x" * 600)))]),
        *("record_size", "shorten engine_id"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_input_is_refused_counted_and_logged(node, case):
    method, messages, cause, text = CASES[case]
    method = method if method == ATTACH else PEER + method
    with refusal(node, cause, text):
        assert text in reason_for_refusing(node, method, *messages)


@pytest.mark.parametrize("method", ["FetchPayloads", "Notify", "AwaitLinks"])
def test_every_call_of_another_cluster_is_refused(node, method):
    with refusal(node, "cluster", "not 'other'"):
        elsewhere = [("kvlink-cluster-bin", b"other")]
        assert "--cluster" in reason_for_refusing(node, PEER + method, b"", metadata=elsewhere)


def test_a_bad_record_among_good_ones_costs_only_itself(node):
    update = gossip(update=Update(records=[LARGE_RECORD, record("small")]))
    sending = stream(node, PEER + "Gossip", hello(), update)
    with refusal(node, "record_size", "from node 'guest'"), sending:
        wait_for(lambda: "small" in node.states("nodes", "name"))
    assert "large" not in node.states("nodes", "name")


def test_a_newer_peer_and_a_newer_connector_are_served(node):
    newer, before = {"protocol_version": 2, "oldest_protocol_version": 1}, node.metric(REFUSALS)
    unknown_kind = GossipRequest(gossip=Gossip.FromString(FUTURE_FIELD)).SerializeToString()
    update = gossip(update=Update(records=[record("from-the-future")]))
    with stream(node, PEER + "Gossip", hello(**newer) + FUTURE_FIELD, unknown_kind, update):
        wait_for(lambda: "from-the-future" in node.states("nodes", "name"))

    events = Event.FromString(FUTURE_FIELD), Event(worker=WorkerState(engine_id="E"))
    with stream(node, ATTACH, attach(*events, **newer) + FUTURE_FIELD) as call:
        messages = map(AttachResponse.FromString, call)
        kinds = (order.WhichOneof("order") for m in messages for order in (m, *m.more))
        orders = [next(kinds), next(kinds)]
    assert orders == ["welcome", "assignment"]
    assert node.metric(REFUSALS) == before


@pytest.mark.parametrize(
    ("reply", "cause"), [(JUNK, "junk"), (HUGE, "message_size")], ids=["junk", "huge"]
)
def test_a_seed_that_answers_with_junk_is_refused(fleet, reply, cause):
    answer = {"Gossip": grpc.stream_stream_rpc_method_handler(lambda *_: iter([reply]))}
    handler = grpc.method_handlers_generic_handler(PEER.strip("/"), answer)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        sidecar = fleet.sidecar("a", "--join", f"127.0.0.1:{port}")
        wait_for(lambda: sidecar.metric(REFUSALS, cause=cause))
        fleet.sidecar("b", join=sidecar)
        wait_equal(lambda: sidecar.metric("kvlink_nodes", state="alive"), 2)
    finally:
        server.stop(None)
