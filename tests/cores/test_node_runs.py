"""What a node knows of a `kvlink run`: that its engine is loading, and which processes are its."""

import pytest

from kvlink_proto import payload_hash
from kvlink_proto.v1.admin_pb2 import NODE_STATE_ALIVE, NODE_STATE_DEAD
from kvlink_proto.v1.engine_pb2 import Assignment, SchedulerState, WorkerState
from kvlink_proto.v1.record_pb2 import AGENT_STATE_CREATED, WorkerEntry
from kvlink_proto.v1.serving_pb2 import FeedReport
from kvlink_sidecar.core import agents
from kvlink_sidecar.errors import RefusalError
from rig import records
from rig.nodes import Host

PARENT, API = "ours.parent", "10.0.0.1:8000"


def loading(address=API):
    host = Host()
    host.tell(PARENT, loading=WorkerEntry(engine_id="E", http_address=address, scheme="https"))
    return host


def start(host, run, incarnation):
    state = WorkerState(engine_id="E", agent_name=run, payload=run.encode())
    host.tell(f"{run}.worker", worker=state)
    entry = records.engine("E", [payload_hash(state.payload)])
    entry.incarnation = incarnation
    host.tell(f"{run}.scheduler", scheduler=SchedulerState(engine=entry))


def test_an_engine_is_listed_from_before_its_first_process_until_its_run_exits():
    host = loading()
    assert host.orders("assignment") == [(PARENT, Assignment())]
    assert [*host.node.directory.unclaimed_workers()] == [
        (
            WorkerEntry(engine_id="E", state=AGENT_STATE_CREATED, http_address=API, scheme="https"),
            "node",
        )
    ]
    host.node.on_exit(PARENT, 0)
    host.node.advance(0)
    assert (host.node.directory.unclaimed(), host.node.agents.loading) == ({}, {})


@pytest.mark.parametrize(
    ("session", "engine_id", "ends"),
    [
        ("ours.worker", "another id", True),
        ("theirs.worker", "E", False),
        ("of no run", "E_dp1", True),
        ("of no run", "another id", False),
    ],
)
def test_loading_ends_with_the_first_process_of_that_run(session, engine_id, ends):
    host = loading()
    host.tell(session, worker=WorkerState(engine_id=engine_id))
    assert host.orders("warm") == [(PARENT, "ours")] * ends
    assert [*host.node.agents.loading] == [PARENT] * (not ends)


@pytest.mark.parametrize(
    ("engine_id", "ours", "theirs", "state", "ends"),
    [
        ("E_dp0", API, API, NODE_STATE_ALIVE, True),
        ("E_dp0", API, API, NODE_STATE_DEAD, False),
        ("E_dp0", API, "10.0.0.2:8000", NODE_STATE_ALIVE, False),
        ("E_dp0", "", "", NODE_STATE_ALIVE, False),
        ("F_dp0", API, API, NODE_STATE_ALIVE, False),
        ("E", API, API, NODE_STATE_ALIVE, False),
    ],
)
def test_a_head_with_no_rank_of_its_own_has_loaded_when_one_runs_elsewhere(
    engine_id, ours, theirs, state, ends
):
    host = loading(address=ours)
    there = records.node_with(engine_id, state=state, http_address=theirs)
    host.node.directory.update({engine_id: there})
    host.node.tick(1)
    assert host.orders("warm", 1) == [(PARENT, "ours")] * ends


def test_a_loading_engine_takes_room_in_the_record_once(monkeypatch):
    monkeypatch.setattr(agents, "MAX_LIVE_BYTES", 50)
    host = loading()
    told = host.node.agents.loading[PARENT]
    host.tell(PARENT, loading=told)
    with pytest.raises(RefusalError, match="with engine 'E'"):
        host.tell("theirs.parent", loading=told)


@pytest.mark.parametrize(
    ("young", "loads", "missing"),
    [(True, True, []), (True, False, ["prefill", "decode"]), (False, True, ["prefill", "decode"])],
)
def test_only_a_new_feed_may_lack_roles_while_an_engine_loads(young, loads, missing):
    (host := loading() if loads else Host()).node.advance(0)
    assert host.node.missing_roles(FeedReport(decided=True, young=young)) == missing


def test_a_run_drains_its_own_engine_and_not_another_with_that_id():
    host = Host()
    start(host, "ours", incarnation="our life")
    start(host, "theirs", incarnation="their life")
    host.node.drain("E", True, "ours")
    assert host.orders("drain") == [("ours.worker", True), ("ours.scheduler", True)]
    assert host.node.schedulers_of("E", "ours") == {"our life": "node"}
    assert host.node.schedulers_of("E") == {"our life": "node", "their life": "node"}
