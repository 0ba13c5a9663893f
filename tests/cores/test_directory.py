import pytest

from kvlink_proto.v1.admin_pb2 import (
    ENGINE_STATE_READY,
    ENGINE_STATE_STARTING,
    ENGINE_STATE_UNREACHABLE,
    NODE_STATE_DEAD,
    NODE_STATE_SUSPECT,
)
from kvlink_proto.v1.record_pb2 import AGENT_STATE_RETIRED
from kvlink_sidecar.directory import join, meant_to_pair, obstacle
from rig.records import CONSUMER, engine, node, profile, worker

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


def test_other_pools_and_models_do_not_pair():
    reader = profile(CONSUMER)
    assert meant_to_pair(reader, profile())
    for source in (profile(pool="other"), profile(model="other"), profile(CONSUMER)):
        assert not meant_to_pair(reader, source)


def test_an_obstacle_names_the_field_and_leniency_lifts_only_vllms_own_check():
    strict, lenient = (profile(CONSUMER, traits={"dtype": "a"}, lenient=x) for x in (False, True))
    other_dtype = profile(traits={"dtype": "b"}, compatibility_hash="other")
    assert (
        obstacle(strict, other_dtype) == "dtype differs: the decoder has 'a' and the prefiller 'b'"
    )
    assert obstacle(lenient, other_dtype) is None
    for reader in (strict, lenient):
        assert obstacle(reader, profile(revision="newer")).startswith("revision differs")
