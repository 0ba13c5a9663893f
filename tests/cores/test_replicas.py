"""What feeds and `doctor` make of replicas and of shared prefixes, with no I/O."""

import pytest

from kvlink_proto.metrics import PREFIX_TOKENS
from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.admin_pb2 import SEVERITY_FAULT, LinkInfo
from kvlink_proto.v1.record_pb2 import HALT_KEEPING, HALT_PAUSED
from kvlink_proto.v1.serving_pb2 import FeedReport, Standing
from kvlink_sidecar.core.feeds import missing_roles
from kvlink_sidecar.doctor import engines, prefixes, usefulness
from kvlink_sidecar.doctor.links import of_links
from kvlink_sidecar.feeds.serving.scope import Scope
from kvlink_sidecar.feeds.serving.terms import Alarm
from rig.nodes import Host
from rig.records import CONSUMER, PRODUCER, REPLICA
from rig.serving import REFUSED, SILENT, Fleet, candidate, names

ALL = set(names("R", 4))
UNSHARED = REPLICA | {"prefix_scheme": "", "fetches": False}


def test_replicas_are_offered_whatever_their_weights_and_links():
    assert Fleet("R1").offered() == {"R1"}
    fleet = Fleet()
    offered = fleet.lists("R1", candidate("R2", weights="new"), troubles=[("R1", "R2", True)])
    assert (offered, fleet.alarms) == ({"R1", "R2"}, {})


def test_a_replica_goes_when_it_hangs_dies_pauses_or_drains():
    assert Fleet().lists(*ALL, troubles=[("R1",)]) == ALL - {"R1"}
    assert Fleet(*ALL).answer(REFUSED, "R1", "R2", "R3") == {"R4"}
    leaving = candidate("R1", halt=HALT_PAUSED), candidate("R2", draining=True)
    assert Fleet(*leaving, "R3").offered() == {"R3"}


def test_suspicion_of_replicas_has_a_budget_and_the_last_that_may_answer_stays():
    fleet = Fleet(*ALL)
    assert fleet.answer(SILENT, "R1") == ALL - {"R1"}
    assert (fleet.answer(SILENT, "R2"), [*fleet.alarms]) == (ALL, [Alarm.TOO_MANY_SUSPECTS])
    assert "R1" in Fleet(candidate("R1", halt=HALT_KEEPING), "P1", "D1").offered()


def test_replicas_and_pairs_are_judged_apart():
    assert Fleet("R1", "P1").offered() == {"R1"}
    assert Fleet("R1", "P1", "D1").offered() == {"R1", "P1", "D1"}
    fleet = Fleet("R1", "P1", "D1", unusable_roles={"replica": "not here"})
    assert (fleet.offered(), fleet.why("R1")) == ({"P1", "D1"}, "not here")


def test_a_feed_follows_the_replacement_of_its_replicas_model():
    scope, old, new = Scope("", ""), candidate("R1", "a:1"), candidate("R2", "b:1", model="n")
    assert [scope.select(up)[0] for up in ([old], [old, new], [new])] == [[old], [old], [new]]


@pytest.mark.parametrize(
    ("reasons", "missing"),
    [
        ({"replica": ""}, []),
        ({"replica": "", "prefill": "no decoder is up"}, []),
        ({"replica": "it is draining"}, ["replica"]),
        ({"replica": "not here", "prefill": "", "decode": ""}, []),
        ({"replica": "not here", "decode": ""}, ["prefill"]),
    ],
)
def test_a_router_needs_a_replica_or_a_pair(reasons, missing):
    standings = {role: Standing(role=role, reason=why) for role, why in reasons.items()}
    assert missing_roles(FeedReport(engines=standings, decided=True)) == missing


def fleet(*roles):
    host = Host()
    for number, role in enumerate(roles):
        host.start(f"E{number}", role)
    return host


def said(host, now=10_000):
    (node := host.node).advance(now)
    found = [
        *usefulness.of_engines(node, now),
        *engines.of_local_engines(node),
        *prefixes.of_engines(node),
        *prefixes.of_fetches(node, now),
    ]
    return [(f.severity == SEVERITY_FAULT, f.cause) for f in found]


@pytest.mark.parametrize(
    "roles",
    [
        [REPLICA],
        [REPLICA, REPLICA],
        [REPLICA, UNSHARED],
        [REPLICA, REPLICA | {"pool": "east"}],
        [REPLICA, REPLICA, REPLICA | {"weights": "new"}, REPLICA | {"weights": "new"}],
        [REPLICA, PRODUCER, CONSUMER],
    ],
)
def test_ordinary_fleets_of_replicas_have_nothing_to_hear(roles):
    assert said(fleet(*roles)) == []


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"weights": "new"}, "weights 'new', and 'E0' 'hash:m'"),
        ({"quantization": "fp8"}, "quantization 'fp8', and 'E0' 'none'"),
        ({"settings": {"rope": "2"}}, "rope '2', and 'E0' 'the default'"),
        ({"prefix_scheme": "t"}, "PYTHONHASHSEED) 't', and 'E0' 's'"),
    ],
)
def test_an_engine_that_can_share_with_none_of_its_peers_gets_advice(other, named):
    ((is_fault, cause),) = said(host := fleet(REPLICA, REPLICA, REPLICA | other))
    assert not is_fault
    assert cause.startswith("engine 'E2' can fetch prefixes from no peer")
    assert cause.endswith(named)
    one, like, unlike = (host.node.directory.engines[f"E{n}"] for n in range(3))
    assert [*engines.of_pairing(one, like)] == []
    assert [f.cause.endswith(named) for f in engines.of_pairing(unlike, one)] == [True]


def test_a_cache_that_cannot_be_shared_is_advice_with_its_cause():
    unshared, unknown = UNSHARED | {"unshared": "no caching"}, REPLICA | {"weights": "unknown"}
    assert said(fleet(unshared)) == [(False, "engine 'E0' shares no prefixes: no caching")]
    assert [is_fault for is_fault, _ in said(fleet(unknown))] == [False]
    ((is_fault, cause),) = said(fleet(REPLICA | {"fetches": False}))
    assert (is_fault, "only offers prefixes" in cause) == (False, True)


def test_fetches_are_a_fault_when_several_and_most_of_their_tokens_fail():
    def fetch(failures, **tokens):
        for _ in range(failures):
            host.node.loads.on_report("E0", api.LoadReport(result=api.LOAD_RESULT_UNFETCHED), 0)
        name = PREFIX_TOKENS.name
        series = [api.Series(metric=name, labels=[r], values=[n]) for r, n in tokens.items()]
        host.tell("E0 scheduler", totals=api.Totals(series=series, causes={"unfetched": "silent"}))
        return said(host, 1)

    host = fleet(REPLICA, REPLICA)
    assert fetch(0) == fetch(2, failed=50_000) == []
    ((is_fault, cause),) = fetch(1, failed=60_000, loaded=100, skipped=10**6)
    assert is_fault
    assert cause.startswith("60000 of 60100 tokens")
    assert cause.endswith("silent")
    assert fetch(0, failed=60_000, loaded=60_000) == []
    assert fetch(0, failed=70_000, loaded=60_000) != said(host, 601) == []


@pytest.mark.parametrize(
    ("state", "cause", "is_fault"),
    [
        (api.LINK_STATE_FAILED, api.LINK_CAUSE_LAYOUT, False),
        (api.LINK_STATE_INCOMPATIBLE, api.LINK_CAUSE_TRANSPORT, False),
        (api.LINK_STATE_FAILED, api.LINK_CAUSE_NIXL, True),
        (api.LINK_STATE_FAILED, api.LINK_CAUSE_FETCH, True),
        (api.LINK_STATE_STALLED, api.LINK_CAUSE_NIXL, True),
    ],
)
def test_a_link_for_prefixes_is_a_fault_only_if_it_ought_to_work(state, cause, is_fault):
    link = LinkInfo(state=state, cause=cause, reason="why", probe_seconds=1, for_prefixes=True)
    (found,) = of_links([link])
    assert (found.check, found.severity == SEVERITY_FAULT) == ("prefixes", is_fault)
    assert not any(role in found.cause + found.remedy for role in ("decoder", "prefiller"))
