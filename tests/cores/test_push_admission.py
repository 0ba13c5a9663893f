"""A decoder's scheduler in push mode: what it asks, and when a request gets its blocks."""

from dataclasses import replace

import pytest

from kvlink_connector.identity.place import Place
from kvlink_connector.identity.request import Adapter, Request
from kvlink_connector.load.claims import LINGER
from kvlink_connector.load.room import Room
from kvlink_connector.load.scheduler import STUCK_AFTER, Admission
from kvlink_connector.wire.messages import Heard, StepOrders
from kvlink_connector.wire.params import answered_source
from kvlink_connector.wire.push import Asked, keys_of
from kvlink_connector.wire.source import MAX_NAME, Attempt, Peer
from kvlink_proto.metrics import READS, UNFENCED_READS
from kvlink_proto.v1.lease_pb2 import OUTCOME_ABORTED
from rig.admitting import IMAGE, Decoder
from rig.cores import GRANT, PREFILLER, issued

LEG = {"do_remote_prefill": True, "remote_engine_id": "P", "router_key": "kept"}
REQUEST = Request("r", [1, 2, 3, 4], 4, LEG)
LEASE = answered_source(issued(), "P", 3)
BEGUN = Heard()


class Pushed(Decoder):
    """It has room for one request."""

    def __init__(self, **traits):
        super().__init__(room=Room(1, 9, lambda _: 1), block_sizes=(4,), **traits)

    def ask(self, *names, **fields):
        for name in names:
            self.admit(replace(REQUEST, id=name, **fields))
        return self.step().asks

    def sample(self, number, **fields):
        place = Place(parent="p", sample=number)
        return self.admit(replace(REQUEST, id=str(number), alias_of="r", place=place, **fields))

    def find(self, name):
        self.on_heard(name, Heard(replace(self.claims.attempt_of(name), source=LEASE)))

    def allocate(self, name, loads=True):
        self.claims.commit(name)
        return self.step({name: loads})


@pytest.fixture
def decoder():
    return Pushed()


def test_a_request_is_asked_for_once_by_its_transfer_and_the_tokens_that_it_will_load(decoder):
    admission = decoder.admit(replace(REQUEST, id="alias", alias_of="r"))
    assert {"router_key": "kept", "remote_block_ids": [[]]}.items() <= admission.params.items()
    assert (admission, decoder.counted) == (
        Admission(admission.params),
        [{"do_remote_prefill": True}],
    )
    ((name, attempt),) = (orders := decoder.step()).asks.items()
    keys, lease = keys_of("r", LEG, REQUEST.content(3, "")), attempt.source.lease
    asked = Asked(peer=Peer("P", ""), lease=lease, tokens=3, keys=keys, block_sizes=(4,))
    assert (name, attempt, orders.needed) == ("alias", Attempt(asked, "D", 0), set())
    assert (decoder.step().asks, decoder.waits("alias"), decoder.loads("alias")) == ({}, True, None)


def test_an_adapter_or_a_transfer_id_gives_other_keys(decoder):
    changes = {}, {"adapter": Adapter(1, "tuned", "/")}, {"params": LEG | {"transfer_id": "t"}}
    asks = [decoder.ask(str(n), alias_of="r", **change)[str(n)] for n, change in enumerate(changes)]
    assert len({attempt.source.keys for attempt in asks}) == 3


def test_a_routers_name_for_the_prefiller_is_made_safe(decoder):
    asks = decoder.ask("r", params=LEG | {"remote_engine_id": "\ud800" * 5000})
    assert asks["r"].source.peer.engine_id == "?" * MAX_NAME


@pytest.mark.parametrize("key", ["kvlink", "remote_block_ids"])
def test_params_that_name_a_lease_are_not_asked_for(decoder, key):
    assert decoder.admit(replace(REQUEST, params=LEG | {key: [[1]]})).refusal


def test_the_same_id_and_prompt_twice_are_two_asks(decoder):
    assert [*decoder.ask("r", "again", alias_of="r")] == ["r", "again"]


def test_blocks_come_when_the_prefill_begins_if_there_is_room_and_else_when_it_ends(decoder):
    decoder.ask(*"abcd")
    for name in "baac":
        decoder.on_heard(name, BEGUN)
    assert (decoder.take_resumed(), [*map(decoder.loads, "abcd")]) == (
        ([], ["b"]),
        [None, 3, None, None],
    )
    decoder.find("d")
    decoder.find("d")  # As another rank does.
    assert (decoder.take_resumed(), decoder.loads("d")) == (([], ["d"]), 3)
    decoder.find("b")
    assert (decoder.take_resumed(), decoder.take_resumed()) == (([], ["b", "a"]), ([], []))


@pytest.mark.parametrize("end", ["aborted", "cached", "failed"])
def test_room_comes_free_however_a_load_ends(decoder, end):
    decoder.ask("r", "next")
    for name in "r", "next":
        decoder.on_heard(name, BEGUN)
    decoder.take_resumed()
    if end == "aborted":
        decoder.on_finished("r", aborted=True)
    else:
        assert decoder.allocate("r", loads=end != "cached").attempts == {}
        assert decoder.take_resumed()[1] == ["next"] * (end == "cached")
    if end == "failed":
        decoder.on_loaded("r", failed=True)
    decoder.take_resumed()
    assert decoder.loads("next") == 3


def test_a_found_lease_is_renewed_and_reported_as_any_other(decoder):
    decoder.ask("r")
    decoder.on_heard("r", Heard(Attempt(LEASE, "D", 7)))  # Of an earlier request of that id.
    assert decoder.waits("r")
    decoder.find("r")
    assert decoder.take_orders({}, False, False, 200).renewals[PREFILLER].lease_ids == [
        GRANT.lease_id
    ]
    assert decoder.allocate("r").attempts == {}
    decoder.on_loaded("r", failed=False)
    assert [event.notice.lease_id for event in decoder.outlet.batch()] == [GRANT.lease_id]
    assert (decoder.counts.of(READS), decoder.counts.of(UNFENCED_READS)) == ({"ok": 1}, {})


def test_one_ranks_refusal_goes_to_all_and_lets_the_request_fail(decoder):
    decoder.ask("r")
    for cause in "first", "second":
        decoder.on_heard("r", Heard(refusal=cause))
    assert (decoder.take_resumed(), decoder.loads()) == (([], ["r"]), 3)
    assert decoder.step().refused == {"r": "first"}


@pytest.mark.parametrize("state", ["new", "asked", "found", "allocated"])
def test_the_ranks_hear_once_of_a_request_that_has_ended(decoder, state):
    decoder.admit(REQUEST)
    attempt = decoder.claims.attempt_of("r")
    if state != "new":
        decoder.allocate("r") if state == "allocated" else decoder.step()
    if state == "found":
        decoder.find("r")
    decoder.on_finished("r", aborted=True)
    assert decoder.needs_step(paused=False) == (state == "new")
    expected = {"new": {"given_back": [attempt]}, "allocated": {"only_loading": True}}
    assert decoder.step() == StepOrders(**expected.get(state, {"unwanted": ["r"]}))
    assert decoder.outcomes == [OUTCOME_ABORTED] * (state == "found")


def test_a_request_that_the_api_turned_down_gives_up_its_whole_transfer(decoder):
    assert decoder.admit(replace(REQUEST, turned_down=True)) == Admission({"router_key": "kept"})
    (attempt,) = decoder.step().given_back
    assert (attempt.source.keys, bool(decoder.claims)) == (keys_of("r", LEG, None), False)


def test_a_paused_engine_steps_to_tell_its_ranks_of_the_pause_and_of_new_asks(decoder):
    assert not decoder.needs_step(paused=True)
    decoder.ask("r")
    assert (decoder.needs_step(paused=False), decoder.needs_step(paused=True)) == (False, True)
    assert (decoder.step(paused=True).paused, decoder.needs_step(paused=True)) == (True, False)
    decoder.admit(replace(REQUEST, id="later"))
    assert decoder.needs_step(paused=True)
    assert not Decoder().step(paused=True).paused


def test_later_samples_wait_for_the_first_and_never_ask(decoder):
    admissions = [decoder.sample(number) for number in range(2)]
    assert (admissions[1], [*decoder.step().asks]) == (Admission({"router_key": "kept"}), ["0"])
    decoder.find("0")
    assert decoder.take_resumed() == ([], ["0"])
    decoder.on_loaded("0", failed=False)
    decoder.sample(2)
    assert (decoder.take_resumed(), [*map(decoder.loads, "12")]) == ((["1"], []), [0, 0])


@pytest.mark.parametrize("why", ["no prefix cache", "absent media"])
def test_samples_that_cannot_use_the_firsts_load_read_its_lease_themselves(why):
    decoder = Pushed(caches_loads=why == "absent media")
    fields = {"token_ids": [IMAGE] * 4} if why == "absent media" else {}
    assert len({decoder.sample(number, **fields).cache_salt for number in range(2)}) == 1
    assert ([*decoder.step().asks], decoder.waits("1")) == (["0"], True)
    decoder.find("0")
    assert decoder.take_resumed() == (["1"], ["0"])
    params = decoder.take_params_to_load("1")
    assert (params["remote_block_ids"], params["remote_engine_id"]) == ([[4, 5]], PREFILLER)
    assert decoder.allocate("1").attempts == {"1": Attempt(LEASE, "D", 1, shared=True)}
    for name in "01":
        decoder.on_loaded(name, failed=False)
    assert decoder.sample(2, **fields).params["remote_block_ids"] == [[4, 5]]
    decoder.on_loaded("2", failed=False)
    steps = [decoder.take_orders({}, False, False, now) for now in (200, 200 + LINGER)]
    assert [len(orders.given_back) for orders in steps] == [0, 1]
    decoder.sample(3, **fields)
    assert (decoder.loads("3"), decoder.claims._leases) == (0, {})


def test_one_request_that_lacks_its_media_shares_nothing(decoder):
    assert decoder.admit(replace(REQUEST, token_ids=[IMAGE] * 4)).cache_salt
    assert not decoder.step().asks["r"].shared


def test_an_engine_that_is_stuck_gives_up_only_leases_and_waits_for_no_prefill(decoder):
    decoder.ask("early", "asked", "found")
    decoder.allocate("early")
    decoder.find("found")
    for now in 100, 100 + STUCK_AFTER:
        decoder.on_stall(1, now)
    assert (decoder.loads("found"), decoder.counts.of(READS)) == (0, {"refused": 1})
