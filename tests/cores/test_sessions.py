import asyncio
import copy

from kvlink_proto.v1.engine_pb2 import AttachResponse as Order
from kvlink_sidecar.rpc import sessions
from kvlink_sidecar.rpc.sessions import Session


def read_late(orders):
    """The messages that a process gets, if it reads only after all these orders."""

    async def read():
        session = Session()
        for order in orders:
            session.put(order)
        session.close()
        return [message async for message in _messages(session)]

    return asyncio.run(read())


async def _messages(session):
    while message := await session.take():
        yield message


def one_by_one(messages):
    orders = [copy.copy(order) for message in messages for order in (message, *message.more)]
    for order in orders:
        order.ClearField("more")
    return orders


def connect(incarnation, size=1):
    return Order(connect={"incarnation": incarnation, "payloads": [{"payload": bytes(size)}]})


def test_a_process_that_reads_late_gets_only_the_last_order_on_each_subject():
    outdated = [connect("gone"), Order(drain=True), Order(probe={"incarnations": ["gone"]})]
    present = [
        connect("live"),
        Order(close="gone"),
        Order(refusal={"incarnation": "live"}),
        Order(refusal={"incarnation": "gone"}),
        Order(probe={"incarnations": ["live"]}),
        Order(drain=False),
        *(Order(release={"lease_id": lease_id}) for lease_id in "ab"),
        *(Order(warm=incarnation) for incarnation in "ab"),
    ]
    assert one_by_one(read_late([*outdated, *present])) == present


def test_orders_share_a_message_up_to_a_page_and_are_left_as_they_were():
    orders = [connect(name, sessions.PAGE_BYTES // 2) for name in "abc"]
    first, second = read_late(orders)
    assert (first.connect, list(first.more), second) == (orders[0].connect, orders[1:2], orders[2])
    assert not orders[0].more


def test_only_releases_are_dropped_from_a_full_queue(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_WAITING", 1)
    orders = [Order(release={"lease_id": "a"}), Order(release={"lease_id": "b"}), Order(drain=True)]
    assert one_by_one(read_late(orders)) == [orders[0], orders[2]]


def test_each_roll_call_has_a_higher_number():
    session = Session()
    assert [session.call_roll(), session.call_roll()] == [1, 2]
