"""Engines that crash, differ or are slow, as a node with no I/O sees them."""

import pytest

from kvlink_connector.sidecar import pulse
from kvlink_proto.v1.admin_pb2 import SEVERITY_FAULT
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.record_pb2 import HALT_SHUTTING_DOWN
from kvlink_proto.v1.serving_pb2 import FeedReport
from kvlink_sidecar.doctor import clients
from rig.nodes import Host
from rig.records import CONSUMER, PRODUCER, REPLICA


def ends(host, name="E", now=0, worker="", scheduler="", says_farewell=True, **entry):
    """`worker` and `scheduler` are their farewells, or None."""
    host.start(name, now=now, entry=entry, says_farewell=says_farewell)
    for session, farewell in (f"{name} worker", worker), (f"{name} scheduler", scheduler):
        host.node.advance(now)
        if farewell is not None:
            host.tell(session, now, farewell=farewell)
        host.node.on_exit(session, now)
    host.node.advance(now)


@pytest.mark.parametrize(
    ("how", "event", "cause"),
    [
        ({}, "stopped", ""),
        ({"worker": None}, "stopped", ""),
        ({"scheduler": None, "draining": True}, "stopped", ""),
        ({"scheduler": None, "halt": HALT_SHUTTING_DOWN}, "stopped", ""),
        ({"scheduler": None, "says_farewell": False}, "stopped", "its connector is too old"),
        ({"scheduler": None}, "crashed", "it ended without a word"),
        ({"scheduler": "é" * 5000, "draining": True}, "crashed", "é" * 200),
        ({"scheduler": "Executor failed", "worker": None}, "crashed", "its worker pp0-tp0 ended"),
    ],
)
def test_every_node_learns_how_an_engine_has_ended(how, event, cause):
    ends(here := Host("here"), **how)
    (far := Host("far")).hear_of(here)
    far.node.advance(0)
    for host in here, far:
        last = host.node.events.kept()[-1]
        assert (last.node, last.subject, last.event) == ("here", "engine E", event)
        assert last.cause.startswith(cause)
        assert len(last.cause.encode()) <= 400


def test_a_new_life_of_an_engine_is_no_end():
    (host := Host()).start("E", says_farewell=True)
    host.node.advance(0)
    host.attach_scheduler("E", incarnation="with new weights", says_farewell=True)
    host.node.advance(0)
    assert {happening.event for happening in host.node.events.kept()} == {"ready"}


def test_the_third_crash_in_an_hour_is_a_fault_and_ranks_that_end_together_count_once():
    host, found = Host(), []
    for number, now in enumerate([0, 1, 2, 100, 200]):
        ends(host, f"E{number}", now, scheduler="MemoryError()")
        found.append([finding.cause for finding in clients.of_crashes(host.node, now)])
    assert found[:-1] == [[]] * 4
    assert found[-1][0].endswith("3 times within an hour. The latest was engine E4: MemoryError()")
    assert [*clients.of_crashes(host.node, 3650)] == []


def differing(*engines, fed=False):
    host = Host()
    for number, (role, entry) in enumerate(engines):
        host.start(f"E{number}", role, entry={"served_model": "m", "http_address": "a:1"} | entry)
    if fed:
        host.node.feeds.on_report(FeedReport(), 0)
    host.node.advance(0)
    return [(f.severity == SEVERITY_FAULT, f.cause) for f in clients.of_settings(host.node)]


def api(flag, value):
    return {"api": {flag: value}}


def test_the_engine_with_the_rarer_setting_is_named():
    usual, short = api("max-model-len", "8192"), api("max-model-len", "2048")
    ((is_fault, cause),) = differing((CONSUMER, usual), (CONSUMER, short), (CONSUMER, usual))
    assert is_fault
    assert cause.startswith("engine 'E1' has --max-model-len 2048, and 'E2' has 8192")
    assert (
        len(differing((CONSUMER, api("api-key", "set")), (PRODUCER, api("api-key", "none")))) == 2
    )


@pytest.mark.parametrize(
    ("flag", "other", "more"),
    [
        ("max-model-len", PRODUCER, {}),
        ("api-key", REPLICA, {}),
        ("api-key", CONSUMER | {"pool": "east"}, {}),
        ("api-key", CONSUMER, {"served_model": "another"}),
        ("api-key", CONSUMER, {"draining": True}),
        ("api-key", CONSUMER, {"api": {}}),
    ],
)
def test_settings_may_differ_where_no_client_feels_it(flag, other, more):
    assert differing((CONSUMER, api(flag, "1")), (other, api(flag, "2") | more)) == []


@pytest.mark.parametrize(("role", "is_fault"), [(CONSUMER, True), (REPLICA, False)])
def test_a_name_that_only_one_engine_serves(role, is_fault):
    ((judged, cause),) = differing((role, {}), (role, {}), (role, {"served_model": "n"}), fed=True)
    assert (judged, cause.startswith("only engine 'E2' serves the name 'n'")) == (is_fault, True)


def steps(work, slowness=1, pauses=0):
    """`work` has the new and earlier tokens of a step's requests."""
    own, now = pulse.Pulse(), pulse.time.monotonic()
    seconds = slowness * sum(new * (1e-4 + 1e-8 * earlier) for new, earlier in work)
    for number in range(pulse.STEPS_KEPT):
        returned = now + seconds + 100 * (number < pauses)
        assert own.on_returned(pulse.kind_of_step(work), now - bool(number), returned) > 0
        now = returned
    return own.take(0, False, ())


@pytest.mark.parametrize(
    ("activity", "causes"),
    [
        (steps([(2048, 0)], 10), ["engine 'E0' takes 10 times as long as its peers"]),
        (steps([(2048, 0)], 2), []),
        (steps([(2048, 0)], pauses=2), []),
        (steps([(2048, 100_000)]), []),
        (steps([(2048, 0)] * 8), []),
        (Activity(), []),
    ],
)
def test_an_engine_is_slow_only_on_the_same_work(activity, causes):
    host, others = Host(), {"E1": steps([(2048, 0)]), "other model": steps([(2048, 0)], 0.01)}
    for name in "E0", "E1":
        host.start(name)
    host.start("other model", PRODUCER | {"model": "other"})
    host.tell("E0 scheduler", activity=activity)
    host.node.advance(0)
    found = clients.of_speed(host.node, 0, others | {"E0": activity})
    assert [finding.cause.removesuffix(" for the same prefills") for finding in found] == causes
