import math

import pytest

from kvlink_proto.v1.peer_pb2 import Accusation
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.gossip import members as module
from kvlink_sidecar.core.gossip.members import (
    ALIVE,
    DEAD,
    FORGET_AFTER,
    LEFT,
    SUSPECT,
    Members,
    stamp_of,
)
from kvlink_sidecar.core.gossip.suspicion import LONGEST, SHORTEST
from kvlink_sidecar.errors import RefusalError

NOW = 100


def record(name="a", generation=5, version=5, **fields):
    return Record(node=name, address=f"{name}:1", generation=generation, version=version, **fields)


def accusation(accuser="", **of):
    return Accusation(stamp=stamp_of(record(**of)), accuser=accuser)


def members_of(names="abcd"):
    members = Members()
    for name in names:
        assert members.merge(record(name), 0)
    return members


def state_at(members, now, name="a"):
    members.expire(now)
    return members.by_name[name].state


def kill(members, name, now):
    assert members.accuse(accusation(name=name), now - LONGEST)
    assert state_at(members, now, name) == DEAD


@pytest.mark.parametrize(
    "of", [{"version": 4}, {"generation": 4}, {"version": 6}, {"name": "stranger"}], ids=str
)
def test_an_accusation_counts_only_against_the_record_that_is_known(of):
    members = members_of()
    assert not members.accuse(accusation("b", **of), NOW)
    assert state_at(members, NOW + LONGEST) == ALIVE


def test_a_refutation_ends_a_suspicion_and_its_late_confirmations_start_no_other():
    members = members_of()
    assert members.accuse(accusation("b"), NOW)
    assert members.merge(record(version=6), NOW)
    assert not members.accuse(accusation("c"), NOW)
    assert state_at(members, NOW + LONGEST) == ALIVE


def test_a_repeated_record_is_no_refutation():
    members = members_of()
    members.accuse(accusation("b"), NOW)
    assert not members.merge(record(), NOW)
    assert state_at(members, NOW) == SUSPECT


def test_the_gone_are_not_accused():
    members = members_of()
    members.merge(record(version=6, left=True), NOW)
    kill(members, "b", NOW)
    assert not members.accuse(accusation("c", version=6), NOW)
    assert not members.accuse(accusation("c", name="b"), NOW)
    assert [state_at(members, NOW, name) for name in "ab"] == [LEFT, DEAD]


def test_an_accusation_is_news_only_from_a_new_accuser_who_can_still_shorten_the_wait():
    members = members_of()
    news = [members.accuse(accusation(accuser), NOW) for accuser in ("", "", *"bbcde")]
    assert news == [True, False, True, False, True, True, False]


@pytest.mark.parametrize(
    ("names", "accusers", "wait"),
    [
        ("abcd", [""], LONGEST),
        ("abcd", "b", LONGEST),
        ("abcd", "bc", LONGEST - (LONGEST - SHORTEST) * math.log(2) / math.log(3)),
        ("abcd", "bcd", SHORTEST),
        ("ab", "b", LONGEST),
        ("ab", ["b", "me"], SHORTEST),
        ("a", ["me"], SHORTEST),
    ],
)
def test_a_suspect_has_less_time_with_each_confirmation_that_is_possible(names, accusers, wait):
    members = members_of(names)
    for accuser in accusers:
        members.accuse(accusation(accuser), NOW)
    assert state_at(members, NOW + wait - 0.01) == SUSPECT
    assert state_at(members, NOW + wait) == DEAD


def test_a_pause_gives_a_suspect_its_time_again():
    members = members_of()
    members.accuse(accusation("b"), NOW)
    members.restart_suspicions(NOW + 1)
    assert [state_at(members, NOW + LONGEST + late) for late in (0, 1)] == [SUSPECT, DEAD]


def test_repairs_bring_what_is_newer_and_the_accusations_but_no_dead_to_a_newcomer():
    members = members_of("abcde")
    kill(members, "a", NOW)
    kill(members, "b", NOW)
    members.accuse(accusation("e", name="c"), NOW)
    theirs = [stamp_of(r) for r in (record("b"), record("c"), record("d", version=4))]
    repairs = [accusation(name="b"), accusation(name="c"), record("d"), record("e")]
    assert list(members.repairs(theirs)) == repairs


def test_the_gone_are_forgotten_in_order_and_only_the_latest_dead_are_still_dialled(monkeypatch):
    monkeypatch.setattr(module, "MAX_FORGOTTEN", 2)
    members = members_of("abcde")
    for late, name in enumerate("abc"):
        kill(members, name, NOW + late)
    members.merge(record("d", version=6, left=True), NOW + 3)
    members.take_changes()
    revision = members.roster_revision
    members.expire(NOW + FORGET_AFTER)
    assert (members.take_changes(), members.roster_revision) == ({"a": None}, revision + 1)
    members.expire(NOW + FORGET_AFTER + 3)
    assert members.lost() == [("b", "b:1"), ("c", "c:1")]
    assert list(members.rings.after("me", 0)) == ["e"]
    assert not members.merge(record("d", version=6, left=True), NOW + FORGET_AFTER + 3)
    members.give_up_on("b")
    members.merge(record("c"), NOW + FORGET_AFTER + 3)
    assert members.lost() == []


def test_a_full_cluster_makes_room_only_by_forgetting_the_gone(monkeypatch):
    monkeypatch.setattr(module, "MAX_MEMBERS", 3)
    members = members_of("ab")
    with pytest.raises(RefusalError, match="limit of 3 members"):
        members.merge(record("c"), NOW)
    kill(members, "a", NOW)
    assert members.merge(record("c"), NOW)
    assert list(members.by_name) == ["b", "c"]


def test_a_member_that_comes_back_is_not_forgotten_and_each_change_has_its_own_revision():
    members = members_of("a")
    revisions = [members.roster_revision]
    for change in record(version=6, left=True), record(version=7):
        assert members.merge(change, 0)
        revisions.append(members.roster_revision)
    members.expire(FORGET_AFTER)
    assert (members.live, len(set(revisions))) == ({"a"}, 3)


def test_a_node_that_is_back_from_the_dead_is_not_forgotten():
    kill(members := members_of(), "a", NOW)
    assert members.merge(record(version=6), NOW)
    assert (state_at(members, NOW + FORGET_AFTER), members.lost()) == (ALIVE, [])
