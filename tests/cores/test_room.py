"""Which push requests get blocks while their prefills run."""

import math

from kvlink_connector.load.room import Room


def room_for(blocks, loads=math.inf, **needs):
    room = Room(blocks, loads, needs.get)
    for request_id in needs:
        room.want(request_id)
    return room, needs


def test_room_is_given_in_the_order_in_which_prefills_began():
    room, _ = room_for(10, a=4, b=6, c=10, never=11, d=0)
    assert (room.admit(), room.admit(), "b" in room, "c" in room) == (["a", "b"], [], True, False)
    room.want("a")  # As another rank says.
    room.leave("b")
    assert room.admit() == []
    room.leave("a")
    assert room.admit() == ["c", "d"]


def test_a_request_that_leaves_the_queue_lets_the_next_one_in():
    room, _ = room_for(10, a=4, b=7, c=6)
    assert room.admit() == ["a"]
    room.leave("b")
    assert room.admit() == ["c"]


def test_so_many_loads_at_most():
    room, _ = room_for(10, loads=2, a=1, b=1, c=1)
    assert room.admit() == ["a", "b"]


def test_a_shared_prefix_takes_room_once_and_until_its_last_user_leaves():
    room, needs = room_for(10, a=5, b=5, c=5, d=2)
    assert room.admit() == ["a", "b"]
    needs.update(a=0, b=1)
    room.on_allocated("a", lambda: [1, 2, 3, 4, 5])
    room.on_allocated("b", lambda: [1, 2, 3, 4])
    room.on_allocated("finished", None)
    assert room.admit() == []
    room.leave("a")
    assert room.admit() == ["c"]
    room.leave("b")
    assert room.admit() == ["d"]
