"""Which engines share prefixes, and the links that a sidecar plans for that."""

from collections import Counter

import pytest

from kvlink_connector.wire import params as kv_params
from kvlink_proto.pairing import UNKNOWN_WEIGHTS, origin, shares_prefixes
from kvlink_proto.v1.engine_pb2 import (
    LINK_STATE_CLOSED,
    LINK_STATE_FAILED,
    LINK_STATE_READY,
    LINK_STATE_STALLED,
    LinkReport,
)
from kvlink_sidecar.core.directory import Directory
from kvlink_sidecar.core.planner import FIRST_RETRY, IDLE_AFTER, TURN, Fetch, Planner, Reader
from rig import records
from rig.cores import CONTENT, GRANT, STOCK_PARAMS
from rig.records import REPLICA, node_with, profile

OFFERS = {"prefix_scheme": REPLICA["prefix_scheme"]}
DECODER = records.CONSUMER | OFFERS
PREFILLER, BOTH = (role | OFFERS | {"fetches": True} for role in (records.PRODUCER, records.BOTH))


@pytest.mark.parametrize(
    "difference",
    [
        {"pool": "another"},
        {"weights": "hash:another"},
        {"quantization": "fp8"},
        {"layout_hash": "another"},
        {"settings": {"stated by": "one side"}},
        {"config": {"rope_theta": "1"}},
        {"prefix_scheme": "another"},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_engines_that_differ_share_nothing_however_lenient(difference):
    one, other = profile(REPLICA, lenient=True), profile(REPLICA, lenient=True, **difference)
    assert origin(one) != origin(other) != ""
    assert (shares_prefixes(one, other), shares_prefixes(other, one)) == (False, False)


@pytest.mark.parametrize(
    "lack", [{"prefix_scheme": ""}, {"weights": ""}, {"weights": UNKNOWN_WEIGHTS}]
)
def test_an_engine_without_a_scheme_or_known_weights_does_not_share_even_with_its_like(lack):
    one = profile(REPLICA, **lack)
    assert (origin(one), shares_prefixes(one, one)) == ("", False)


def test_the_role_and_the_model_s_name_do_not_matter_but_a_decoder_only_offers():
    settings = dict.fromkeys("abcdefgh", "1")
    prefiller = profile(PREFILLER, weights="hash:w", settings=settings)
    settings = dict(reversed(settings.items()))
    decoder = profile(DECODER, weights="hash:w", settings=settings, model="renamed")
    assert shares_prefixes(prefiller, decoder)
    assert not shares_prefixes(decoder, prefiller)


class Engine:
    """The engine "E", and the planner of its workers' sidecar."""

    def __init__(self, role, *others, ranks=1, max_links=64, name="E"):
        self.directory, self.ranks = Directory(), [f"E{rank}" for rank in range(ranks)]
        self.planner, hashes = Planner(max_links, self.directory), [*map(str.encode, self.ranks)]
        for rank in self.ranks:
            self.planner.on_reader(Reader(rank, name, rank.encode(), profile(role)), (), 0)
        workers = [records.worker(each, "E") for each in hashes]
        self.sees(records.node("E", workers, [records.engine("E", hashes, role)]), *others)

    def sees(self, *members):
        self.planner.on_engines(self.directory.update({m.record.node: m for m in members}))

    def plan(self, now=0):
        """The engines that it connects to, and those whose links it closes."""
        actions = self.planner.plan(now)
        connects = [a.engine.entry.incarnation for a in actions if isinstance(a, Fetch)]
        orders = [action.message for action in actions if not isinstance(action, Fetch)]
        return connects, [order.close for order in orders if order.close]

    def reports(self, target, state, ranks=None):
        for rank in ranks or self.ranks:
            report = LinkReport(engine_id=target, incarnation=target, state=state)
            self.planner.on_report(rank, report, 0)

    def link_all(self):
        for target in (targets := set(self.plan()[0])):
            self.reports(target, LINK_STATE_READY)
        return targets

    def holders(self):
        return self.planner.holders("E")


@pytest.mark.parametrize(
    ("role", "linked", "holders"),
    [
        (REPLICA, {"R", "P", "D"}, {"R", "P", "D"}),
        (PREFILLER, {"R", "P", "D"}, {"R", "P", "D"}),
        (BOTH, {"R", "P", "D", "unshared"}, {"R", "P", "D"}),
        (DECODER, {"P", "unshared"}, set()),
        (REPLICA | {"fetches": False}, set(), set()),
        (REPLICA | {"weights": UNKNOWN_WEIGHTS}, set(), set()),
    ],
)
def test_an_engine_that_fetches_links_to_all_of_its_origin(role, linked, holders):
    peers = {"R": REPLICA, "P": PREFILLER, "D": DECODER, "unshared": records.PRODUCER}
    peers |= {"fp8": REPLICA | {"quantization": "fp8"}}
    peers |= {"unknown": REPLICA | {"weights": UNKNOWN_WEIGHTS}}
    engine = Engine(role, *(node_with(*peer) for peer in peers.items()))
    assert (engine.link_all(), engine.holders()) == (linked, holders)


def test_a_peer_is_a_holder_only_while_every_rank_s_link_to_it_is_ready():
    engine = Engine(REPLICA, node_with("R", REPLICA), ranks=2)
    assert engine.plan() == (["R", "R"], [])
    engine.reports("R", LINK_STATE_READY, ["E0"])
    assert engine.holders() == set()
    engine.reports("R", LINK_STATE_READY, ["E1"])
    assert (engine.holders(), engine.planner.holders("R")) == ({"R"}, set())
    engine.reports("R", LINK_STATE_STALLED, ["E0"])
    assert engine.holders() == set()


def test_a_draining_peer_stays_a_holder_until_it_exits_but_gets_no_new_link():
    engine = Engine(REPLICA, node_with("R", REPLICA))
    engine.link_all()
    engine.sees(node_with("R", REPLICA, draining=True), node_with("S", REPLICA, draining=True))
    assert (engine.plan(), engine.holders()) == (([], []), {"R"})
    engine.sees(node_with("R", REPLICA, retired=True))
    assert (engine.plan(), engine.holders()) == (([], ["R"]), set())


def test_a_peer_whose_profile_changes_is_judged_again():
    engine = Engine(REPLICA, node_with("R", REPLICA))
    assert engine.link_all() == engine.holders() == {"R"}
    engine.sees(node_with("R", REPLICA | {"weights": UNKNOWN_WEIGHTS}))
    assert engine.holders() == set()


def test_a_broken_link_for_prefixes_is_not_held_against_a_pair():
    engine = Engine(BOTH, node_with("P", PREFILLER), node_with("D", DECODER))
    for target in engine.link_all():
        report = LinkReport(incarnation=target, state=LINK_STATE_STALLED, reason="no answer")
        engine.planner.on_report("E0", report, 0)
    assert [trouble.prefiller for trouble in engine.planner.faults(0)] == ["P"]


def test_under_the_cap_the_links_that_requests_depend_on_come_first():
    decoders = (node_with(f"D{number}", DECODER) for number in range(8))
    engine = Engine(BOTH, *decoders, node_with("B", BOTH), node_with("P", PREFILLER), max_links=2)
    assert engine.link_all() == {"P", "B"}
    assert engine.plan(2 * IDLE_AFTER) == ([], [])


@pytest.mark.parametrize("role", [PREFILLER, BOTH])
def test_a_link_that_requests_depend_on_takes_the_place_of_one_for_prefixes_at_once(role):
    peers = node_with("P", PREFILLER), node_with("D1", DECODER), node_with("D2", DECODER)
    engine = Engine(BOTH, *peers, max_links=3)
    engine.link_all()
    engine.sees(node_with("new", role))
    connects, (closed,) = engine.plan()
    assert (connects, closed in ("D1", "D2")) == (["new"], True)
    assert "needs its place" in engine.planner.readers["E0"].links[closed].reason
    assert engine.plan() == ([], [])
    engine.reports(closed, LINK_STATE_CLOSED)
    engine.reports("new", LINK_STATE_READY)
    assert engine.plan(2 * IDLE_AFTER) == ([], [])
    assert engine.holders() == {"P", "D1", "D2", "new"} - {closed}


@pytest.mark.parametrize(("role", "new"), [(BOTH, DECODER), (PREFILLER, PREFILLER)])
def test_one_link_for_prefixes_does_not_take_the_place_of_another(role, new):
    engine = Engine(role, node_with("D", DECODER), max_links=1)
    engine.link_all()
    engine.sees(node_with("new", new))
    assert engine.plan(2 * IDLE_AFTER) == ([], [])


def test_a_link_that_requests_depend_on_gets_its_place_back_after_a_failure():
    engine = Engine(BOTH, node_with("P", PREFILLER), node_with("D", DECODER), max_links=1)
    assert engine.link_all() == {"P"}
    engine.reports("P", LINK_STATE_FAILED)
    assert engine.link_all() == {"D"}
    assert engine.plan(FIRST_RETRY) == (["P"], ["D"])


def test_over_the_cap_a_link_for_prefixes_closes_first():
    engine = Engine(BOTH, node_with("P", PREFILLER), node_with("D", DECODER), max_links=2)
    engine.link_all()
    engine.planner.on_used("E0", "D", 2 * IDLE_AFTER)
    engine.reports("asked for", LINK_STATE_READY)
    assert engine.plan(2 * IDLE_AFTER) == ([], ["D"])


def test_a_link_that_is_reported_before_its_peer_is_known_is_still_one_for_prefixes():
    engine = Engine(BOTH)
    engine.reports("D", LINK_STATE_STALLED)
    engine.sees(node_with("D", DECODER))
    assert engine.planner.readers["E0"].links["D"].for_prefixes


def test_a_link_is_one_for_prefixes_from_its_first_order_or_report():
    planned, reported = (Engine(BOTH, node_with("D", DECODER)) for _ in range(2))
    planned.plan()
    reported.reports("D", LINK_STATE_STALLED)
    for engine in planned, reported:
        assert engine.planner.readers["E0"].links["D"].for_prefixes is True


def test_an_origin_fits_in_a_ticket():
    params = kv_params.issue(STOCK_PARAMS, CONTENT, GRANT, "f" * 32, "", origin(profile(REPLICA)))
    assert kv_params.read_ticket(params).origin == origin(profile(REPLICA))


def test_an_engine_that_does_not_fetch_makes_no_link_beside_one_that_it_has():
    engine = Engine(REPLICA | {"fetches": False}, node_with("R", REPLICA), node_with("S", REPLICA))
    engine.reports("R", LINK_STATE_READY)
    assert (engine.plan(), engine.holders()) == (([], []), set())


def turn_of(name, peers):
    """When that replica links to a new one, which it learns of at 100 s."""
    engine = Engine(REPLICA, *(node_with(f"R{n}", REPLICA) for n in range(peers)), name=name)
    assert len(engine.link_all()) == peers
    engine.sees(node_with("new", REPLICA))
    waits = (n * TURN for n in range(peers + 1))
    return next(wait for wait in waits if engine.plan(100 + wait)[0] == ["new"])


def test_a_fleet_s_links_for_a_new_engine_s_prefixes_take_turns():
    turns = Counter(turn_of(f"E{number}", peers=31) for number in range(32))
    assert max(turns.values()) <= 4
    assert 24 * TURN < max(turns) <= 31 * TURN


def test_a_reader_waits_for_its_turn_only_if_it_has_a_rival():
    assert (turn_of("E", peers=0), turn_of("E", peers=1)) == (0, TURN)


def test_turns_end_in_a_time_that_the_cap_bounds():
    engine = Engine(REPLICA, max_links=3)
    engine.sees(*(node_with(f"R{number}", REPLICA) for number in range(100)))
    assert len(engine.plan(100)[0] + engine.plan(100 + 2 * TURN)[0]) == 3


def test_a_link_that_requests_depend_on_waits_for_no_turn():
    engine = Engine(BOTH, *(node_with(f"D{number}", DECODER) for number in range(31)))
    engine.link_all()
    engine.sees(node_with("P", PREFILLER))
    assert engine.plan() == (["P"], [])


def test_an_engine_s_turn_is_forgotten_with_it():
    engine = Engine(REPLICA, node_with("R", REPLICA))
    assert "R" in engine.planner.readers["E0"].turns
    engine.sees(node_with("R", REPLICA, retired=True))
    assert "R" not in engine.planner.readers["E0"].turns
