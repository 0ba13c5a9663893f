"""How two legs find each other, and what a prefiller's scheduler tells its ranks of one."""

import msgspec
import pytest

from kvlink_connector.hold.postings import Postings, Running
from kvlink_connector.identity.place import Place
from kvlink_connector.wire.digest import Content
from kvlink_connector.wire.push import Leg, Posting, keys_of
from rig.cores import CONTENT, GRANT, issued

KEYS = keys_of("request", {}, CONTENT)
SIZES = 4, 0
BLOCKS = [10, 11, 12, 13], [20]


def keys(request_id, content=CONTENT, **params):
    return keys_of(request_id, params, content)


def test_legs_meet_by_transfer_and_prompt():
    wrapped = "cmpl-a-0-0123abcd", "2_cmpl-a-1-4567ef01", "cmpl-a-0", "chatcmpl-a-0123abcd", "a"
    assert len({*map(keys, wrapped)}) == 1
    assert keys("one", transfer_id="t") == keys("other", transfer_id="t") != keys("one")
    assert keys("one", transfer_id=7) == keys("one", transfer_id="") == keys("one")
    assert not {*keys("cmpl-a-0")} & {*keys("cmpl-b-0")}
    assert keys("a", Content([1, 2, 3], position_delta=5)) == keys("a")
    for other in Content([1, 2, 4]), Content([1, 2, 3], "adapter"), Content([1, 2, 3], "", "salt"):
        assert keys("\ud800", other).own != keys("\ud800").own
        assert keys("\ud800", other).transfer == keys("\ud800").transfer


@pytest.mark.parametrize(
    ("request_id", "params"), [("made up", {"remote_request_id": "a"}), ("a", {})]
)
def test_a_request_that_the_api_turned_down_names_its_whole_transfer(request_id, params):
    assert keys(request_id, None, **params) == (keys("cmpl-a-3-0123abcd").transfer,) * 2


class Prefill(Postings):
    def __init__(self, place=None, **options):
        super().__init__(SIZES, **options)
        self.on_arrival("r", place or Place(), KEYS)

    def step(self, computed=None, in_flight=0, last=False, preemptions=0, scheduled=True):
        """Returns the run and the blocks that are posted, if there is news."""
        running = {
            "r": None if computed is None else Running(computed, in_flight, last, preemptions)
        }
        ids = ["r", "no prefill"] if scheduled and running["r"] else []
        self.leg = self.take_news(ids, running.__getitem__, {"r": BLOCKS}.get).get("r")
        if self.leg and self.leg.posting:
            self.posting = msgspec.msgpack.decode(self.leg.posting, type=Posting)
            return self.posting.run, list(self.posting.blocks)
        return self.leg

    def is_empty(self):
        return not any(kept for kept in vars(self).values() if type(kept) is dict)


def test_a_queued_request_is_posted_once_and_not_looked_at():
    prefill = Prefill()
    assert (prefill.has_news, prefill.step(), prefill.leg.lease) == (True, (0, []), "")
    assert (prefill.has_news, prefill.take_news((), None, None)) == (False, {})


def test_only_full_blocks_of_steps_that_have_ended_are_posted():
    prefill = Prefill()
    # The hit of 4 tokens may be on a block that another request is computing in this step.
    assert (prefill.step(4), prefill.step(10, in_flight=6)) == ((1, []), None)
    assert prefill.step(14, in_flight=4, last=True) == (1, [[10, 11], []])
    assert prefill.posting == Posting(1, True, 10, SIZES, [[10, 11], []])
    assert prefill.step(14, last=True, scheduled=False) == (1, [[10, 11, 12], []])
    assert prefill.step(14, last=True) is None


def test_tokens_that_a_drafter_may_rewrite_are_held_back():
    prefill = Prefill(unsettled=2)
    prefill.step(0)
    assert (prefill.step(1), prefill.step(9)) == (None, (1, [[10], []]))


@pytest.mark.parametrize("loss", [{"computed": 12, "preemptions": 1}, {"computed": 4}])
@pytest.mark.parametrize("seen_waiting", [False, True])
def test_blocks_that_were_lost_begin_a_new_run(loss, seen_waiting):
    prefill = Prefill()
    prefill.step(0)
    prefill.step(8)
    if seen_waiting:
        assert (prefill.step(), prefill.take_news((), None, None)) == (None, {})
    assert (prefill.step(**loss), prefill.step(**loss)) == ((2, []), None)


@pytest.mark.parametrize("final_keys", [None, KEYS])
def test_a_finished_prefill_is_posted_with_what_vllm_adds_and_until_its_lease_ends(final_keys):
    prefill = Prefill()
    prefill.step(0)
    params = issued()
    assert prefill.on_finished("r", params, final_keys) is params
    params["kv_checksums"] = "added"
    assert (prefill.step(), prefill.posting.params["kv_checksums"]) == ((1, []), "added")
    assert prefill.leg == Leg(KEYS, prefill.leg.posting, GRANT.lease_id)
    prefill.on_freed("r")
    assert (prefill.step(), prefill.is_empty()) == (Leg(KEYS, b""), True)


@pytest.mark.parametrize("params", [None, issued()])
def test_an_abort_ends_the_leg_and_so_does_kv_of_another_adapter(params):
    prefill = Prefill()
    assert prefill.on_finished("r", params, keys("request", Content([1, 2, 3], "new"))) is params
    assert (prefill.step(), prefill.is_empty()) == (Leg(KEYS, b""), True)
    assert prefill.on_finished("no prefill", params) is params


def test_later_samples_hold_nothing_and_answer_with_the_firsts_params():
    prefill = Prefill(Place(parent="p"))
    for sample in 1, 2, 3:
        prefill.on_arrival(str(sample), Place(parent="p", sample=sample), KEYS)
    assert [*map(prefill.may_hold, ["r", "1", "other"])] == [True, False, True]
    assert prefill.on_finished("1", None) is None
    assert prefill.on_finished("r", params := issued()) is prefill.on_finished("2", None) is params
    prefill.on_freed("r")
    assert (prefill.on_finished("3", None), prefill.step()) == (None, Leg(KEYS, b""))
    assert prefill.is_empty()


def test_the_end_of_a_lease_leaves_a_later_request_of_the_same_id_its_samples():
    prefill = Prefill(Place(parent="p"))
    prefill.on_arrival("again", Place(parent="p"), KEYS)
    prefill.on_arrival("sample", Place(parent="p", sample=1), KEYS)
    prefill.on_freed("r")
    assert prefill.on_finished("again", issued()) == prefill.on_finished("sample", None)


def test_each_running_prefill_is_looked_at_until_it_has_ended():
    prefill, names = Prefill(), [*"abcdefgh"]
    for name in names:
        prefill.on_arrival(name, Place(), KEYS)
    prefill.take_news(["r", *names], lambda _: Running(0, 0, False, 0), None)
    prefill.on_finished("r", issued())
    looked_at = []
    prefill.take_news((), looked_at.append, None)
    assert sorted(looked_at) == names
    assert prefill.take_news(names, lambda _: None, None) == {}
