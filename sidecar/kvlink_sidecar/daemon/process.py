"""The process: it binds, tells systemd that it is ready, runs, and leaves on a signal."""

import asyncio
import contextlib
import logging
import signal
import time
from dataclasses import replace
from importlib.metadata import version
from random import Random

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvlink_proto.address import Address
from kvlink_proto.channels import MAX_MESSAGE_BYTES, SERVER_OPTIONS, Options
from kvlink_proto.v1.admin_pb2 import GetStatusResponse
from kvlink_proto.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from kvlink_proto.v1.engine_pb2 import AgentSettings
from kvlink_proto.v1.engine_pb2_grpc import add_EngineServiceServicer_to_server
from kvlink_proto.v1.peer_pb2_grpc import add_PeerServiceServicer_to_server
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.admin.draining import Draining
from kvlink_sidecar.admin.measuring import Measuring
from kvlink_sidecar.admin.service import AdminService
from kvlink_sidecar.core.agents import Agents
from kvlink_sidecar.core.gossip.protocol import Protocol
from kvlink_sidecar.core.limits import MAX_PEER_MESSAGE_BYTES
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.daemon import listeners
from kvlink_sidecar.daemon.config import Settings
from kvlink_sidecar.daemon.notify import keep_informed, notify
from kvlink_sidecar.doctor.examiner import Doctor
from kvlink_sidecar.doctor.reach import Reach
from kvlink_sidecar.doctor.survey import Survey
from kvlink_sidecar.observe import listings
from kvlink_sidecar.observe.metrics import MetricsServer, SecurityCollector
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.engine_service import EngineService
from kvlink_sidecar.rpc.guard import Guard
from kvlink_sidecar.rpc.local_users import LocalUsers
from kvlink_sidecar.rpc.peer_service import PeerService
from kvlink_sidecar.rpc.peers import Peers
from kvlink_sidecar.rpc.runtime import Runtime
from kvlink_sidecar.tls.credentials import Credentials

log = logging.getLogger(__name__)

# A certificate is checked only as a connection opens, so connections are made to open again.
MAX_CONNECTION_AGE = 600


async def run(settings: Settings, credentials: Credentials | None) -> None:
    stop = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)

    async with contextlib.AsyncExitStack() as stack:
        local = listeners.LocalSocket(settings.socket)
        stack.push_async_callback(local.close)
        metrics = MetricsServer(settings.metrics_listen)
        stack.callback(metrics.close)
        refusals, callers = Refusals(), credentials.callers if credentials else None
        users = LocalUsers(settings.socket) if settings.loopback_only else None
        peer_server = grpc.aio.server(
            interceptors=[Guard(refusals, MAX_PEER_MESSAGE_BYTES, callers, users)],
            options=SERVER_OPTIONS + (_ageing() if credentials else []),
        )
        secured = credentials.for_server() if credentials else None
        port = listeners.bind_port(peer_server, settings.listen, secured)
        if callers:
            callers.port = port
        if users:
            users.on_bound(replace(settings.listen, port=port))

        address = settings.advertise or settings.listen
        address = replace(address, port=address.port or port)
        node = _build_node(settings, address, metrics.address)
        peers = Peers(settings.cluster, settings.loopback_only, credentials, refusals)
        runtime = Runtime(node, peers, refusals, settings.join)
        survey = Survey(runtime, peers, credentials)
        reach = Reach(settings.join, node, peers, survey)
        doctor = Doctor(node, reach, survey, refusals, credentials, settings.warnings)
        measuring = Measuring(runtime, survey)
        draining = Draining(node, runtime.wake, survey)
        about = GetStatusResponse(
            node=settings.node_name,
            cluster=settings.cluster,
            version=version("kvlink"),
            address=str(address),
            metrics_address=str(metrics.address),
            tls=credentials is not None,
        )
        for_peers = PeerService(
            runtime,
            settings.cluster,
            survey.answer,
            doctor.check_for_peer,
            measuring.here,
            draining.here,
        )
        add_PeerServiceServicer_to_server(for_peers, peer_server)
        admin = AdminService(node, runtime.wake, survey, doctor, measuring, draining, about)
        await local.serve(lambda: _local_server(EngineService(runtime), admin, refusals))
        await peer_server.start()
        stack.push_async_callback(peer_server.stop, None)
        metrics.serve(node, SecurityCollector(refusals, credentials), doctor)

        log.info("node %s serves %s, and peers at %s", node.name, settings.socket, address)
        for warning in settings.warnings:
            log.warning("%s", warning)
        notify("READY=1")
        informing = keep_informed(lambda: listings.status_line(node))
        await runtime.run_until(stop, informing, doctor.watch(), local.watch())
        notify("STOPPING=1")
    # The calls that the servers have just ended need a moment, or gRPC logs each as a crash.
    if unfinished := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(unfinished, timeout=1)
    log.info("stopped")


async def _local_server(
    engines: EngineService, admin: AdminService, refusals: Refusals
) -> grpc.aio.Server:
    guard = Guard(refusals, MAX_MESSAGE_BYTES)
    server = grpc.aio.server(interceptors=[guard], options=SERVER_OPTIONS)
    add_EngineServiceServicer_to_server(engines, server)
    add_AdminServiceServicer_to_server(admin, server)
    await _describe(server)
    return server


async def _describe(server: grpc.aio.Server) -> None:
    """Health and reflection, for grpcurl and its kind."""
    services = ["kvlink_proto.v1.AdminService", "kvlink_proto.v1.EngineService"]
    servicer = health.aio.HealthServicer()
    for service in services:
        await servicer.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )


def _ageing() -> Options:
    return [
        ("grpc.max_connection_age_ms", MAX_CONNECTION_AGE * 1000),
        ("grpc.max_connection_age_grace_ms", MAX_CONNECTION_AGE * 100),
    ]


def _build_node(settings: Settings, address: Address, metrics_address: Address) -> Node:
    record = Record(
        node=settings.node_name,
        address=str(address),
        generation=time.time_ns() // 1000,
        version=1,
        metrics_address=str(metrics_address),
    )
    agent_settings = AgentSettings(
        backends=settings.agent_backends,
        progress_delay_us=round(settings.agent_progress_delay * 1e6),
    )
    return Node(
        Protocol(record, settings.cluster, bool(settings.join), Random()),
        Agents(settings.node_name, agent_settings),
        settings.max_links,
    )
