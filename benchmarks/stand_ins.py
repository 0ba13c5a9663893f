"""Workers and schedulers with no vLLM behind them, for timing a sidecar alone."""

import asyncio
from contextlib import asynccontextmanager

import grpc

from kvlink_connector.sidecar.client import SidecarClient
from kvlink_proto import payload_hash
from kvlink_proto.channels import socket_target
from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from rig import records
from rig.waiting import DEADLINE

PAYLOAD_BYTES = 20_000


def channel_to(sidecar):
    return grpc.aio.insecure_channel(socket_target(sidecar.socket))


def states(name, role, ranks=1, payload_bytes=PAYLOAD_BYTES, **profile):
    """The first event of an engine's scheduler, and of each of its workers."""
    payloads = [f"{name}/{rank}".encode().ljust(payload_bytes) for rank in range(ranks)]
    entry = records.engine(name, map(payload_hash, payloads), role)
    entry.profile.CopyFrom(records.profile(role, **profile))
    workers = [api.WorkerState(engine_id=name, payload=p, profile=entry.profile) for p in payloads]
    scheduler = api.SchedulerState(engine=entry, warm_up_seconds=60)
    return api.Event(scheduler=scheduler), *(api.Event(worker=worker) for worker in workers)


class Party:
    def __init__(self, state):
        self.state = state

    def whole_state(self):
        return [self.state]

    def reminders(self):
        return []

    def on_order(self, order):
        pass


def attach_client(stack, node, state):
    """One process, on the connector's own client. It ignores its orders."""
    client = SidecarClient(node.socket, party := Party(state))
    client.attach(DEADLINE)
    stack.callback(client.close)
    return party, client


@asynccontextmanager
async def attach_engine(channel, name, role, reading=None, **options):
    """Returns once the sidecar says that the engine's links are ready.

    It takes its orders only while the event `reading` is set, if there is one.
    """
    warm = asyncio.Event()
    streams = [
        asyncio.create_task(_obey(channel, f"{name}/{number}", state, warm, reading))
        for number, state in enumerate(states(name, role, **options))
    ]
    try:
        await asyncio.wait_for(warm.wait(), 60)
        yield
    finally:
        for stream in streams:
            stream.cancel()


async def _obey(channel, session, state, warm, reading):
    """Says that each order is carried out."""
    call = EngineServiceStub(channel).Attach()
    first = api.AttachRequest(**records.GREETING, session=session, events=[state])
    await call.write(first)
    async for message in call:
        if reading:
            await reading.wait()
        reports = api.AttachRequest()
        for order in message, *message.more:
            if order.warm:
                warm.set()
            elif order.roll_call:
                reports.events.add(roll_call=order.roll_call)
            elif order.pulse:
                reports.events.add(activity=api.Activity())
            elif order.HasField("connect") or order.close:
                outcome = api.LINK_STATE_CLOSED if order.close else api.LINK_STATE_READY
                target = order.close or order.connect.incarnation
                reports.events.add(link=api.LinkReport(incarnation=target, state=outcome))
        if reports.events:
            await call.write(reports)
