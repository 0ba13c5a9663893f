import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_proto.pairing import meant_to_pair, obstacle
from kvlink_proto.v1.admin_pb2 import (
    ENGINE_STATE_READY,
    ENGINE_STATE_STARTING,
    ENGINE_STATE_UNREACHABLE,
    NODE_STATE_ALIVE,
    NODE_STATE_DEAD,
    NODE_STATE_SUSPECT,
)
from kvlink_proto.v1.record_pb2 import AGENT_STATE_PUBLISHED, AGENT_STATE_RETIRED
from kvlink_sidecar.core.directory import Directory
from rig.records import CONSUMER, engine, join, node, profile, worker

HEAD = node("head", [worker(b"1")], [engine("P", [b"0", b"1"])])


def test_an_engine_is_ready_with_all_its_ranks_wherever_they_run():
    assert join([HEAD]).engines["P"].state == ENGINE_STATE_STARTING
    whole = join([HEAD, node("other", [worker(b"0")])]).engines["P"]
    assert (whole.state, whole.nodes) == (ENGINE_STATE_READY, ["head", "other"])


def test_a_rank_of_another_life_does_not_complete_an_engine():
    directory = join([HEAD, node("other", [worker(b"old 0")])])
    assert directory.engines["P"].state == ENGINE_STATE_STARTING


@pytest.mark.parametrize(
    ("node_state", "engine_state"),
    [(NODE_STATE_SUSPECT, ENGINE_STATE_READY), (NODE_STATE_DEAD, ENGINE_STATE_UNREACHABLE)],
)
def test_a_silent_node_retires_nothing(node_state, engine_state):
    directory = join([HEAD, node("other", [worker(b"0")], state=node_state)])
    assert (directory.engines["P"].state, directory.retired) == (engine_state, set())


def test_one_retired_rank_retires_the_engine():
    directory = join([HEAD, node("other", [worker(b"0", state=AGENT_STATE_RETIRED)])])
    assert (directory.engines, directory.retired) == ({}, {"P"})


def test_an_engine_follows_a_sidecar_that_comes_back_under_a_new_name():
    hosted = [worker(b"0")], [engine("P", [b"0"])]
    found = join([node("new", *hosted), node("old", *hosted, NODE_STATE_DEAD)]).engines["P"]
    assert (found.state, found.nodes) == (ENGINE_STATE_READY, ["new"])


HASHES = [b"0", b"1", b"2", b"3"]
AGENT_STATES = [AGENT_STATE_PUBLISHED, AGENT_STATE_PUBLISHED, AGENT_STATE_RETIRED]
CONTENTS = st.tuples(
    st.lists(st.builds(worker, st.sampled_from(HASHES), state=st.sampled_from(AGENT_STATES))),
    st.lists(st.sampled_from([engine("P", HASHES[:2]), engine("Q", HASHES[2:])]), max_size=2),
    st.sampled_from([NODE_STATE_ALIVE, NODE_STATE_DEAD]),
)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | CONTENTS)))
def test_changes_one_by_one_give_the_same_directory_as_all_at_once(changes):
    directory, members = Directory(), {}
    for name, content in changes:
        members[name], before = content and node(name, *content), dict(directory.engines)
        reported = directory.update({name: members[name]})
        assert {i for i in "PQ" if before.get(i) != directory.engines.get(i)} <= set(reported)
    assert vars(directory) == vars(join(filter(None, members.values())))
    present = [member for member in members.values() if member]
    listed = {r.payload_hash for m in present for e in m.record.engines for r in e.ranks}
    assert set().union(*directory.unclaimed().values()) == {
        m.record.node
        for m in present
        for w in m.record.workers
        if m.live and w.payload_hash not in listed and w.state != AGENT_STATE_RETIRED
    }


def test_other_pools_and_models_do_not_pair():
    reader = profile(CONSUMER)
    assert meant_to_pair(reader, profile())
    for source in (profile(pool="other"), profile(model="other"), profile(CONSUMER)):
        assert not meant_to_pair(reader, source)


def test_an_obstacle_names_the_field_and_leniency_does_not_lift_the_pool():
    strict, lenient = (profile(CONSUMER, traits={"dtype": "a"}, lenient=x) for x in (False, True))
    other_dtype = profile(traits={"dtype": "b"}, layout_hash="other")
    assert (
        obstacle(strict, other_dtype) == "dtype differs: the decoder has 'a' and the prefiller 'b'"
    )
    assert obstacle(lenient, other_dtype) is None
    for reader in (strict, lenient):
        assert obstacle(reader, profile(pool="other")).startswith("pool differs")


def test_a_change_reports_only_the_engines_that_it_touches():
    workers, engines = [worker(b"0"), worker(b"1")], [engine("P", [b"0"]), engine("Q", [b"1"])]
    directory = join([node("a", workers, engines)])
    workers[1] = worker(b"1", state=AGENT_STATE_RETIRED)
    assert directory.update({"a": node("a", workers, engines)}) == ["Q"]
    assert directory.update({"a": node("a", workers, engines, NODE_STATE_SUSPECT)}) == []
    assert directory.update({"a": node("a", workers, engines, NODE_STATE_DEAD)}) == ["P", "Q"]
