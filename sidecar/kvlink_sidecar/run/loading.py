"""Speaks for an engine while its model loads, since the connector attaches only after that."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import grpc

from kvlink_proto.address import api_ports
from kvlink_proto.channels import socket_channel
from kvlink_proto.v1.engine_pb2 import AttachRequest, Event
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from kvlink_proto.v1.record_pb2 import WorkerEntry
from kvlink_proto.versions import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION

RETRY = 0.1


class Loading:
    def __init__(self, socket: str, engine_id: str, api: str) -> None:
        """`api` is its kvlink_http_address, unless another node has its API."""
        self.socket, self.engine_id, self.run = socket, engine_id, secrets.token_hex(4)
        self._entry = WorkerEntry(engine_id=engine_id)
        with suppress(ValueError):  # The engine will say what is wrong with it.
            self._entry.scheme, first, _ = api_ports(api)
            self._entry.http_address = str(first)
        self.may_have_attached = False
        threading.Thread(target=self._speak, name="loading", daemon=True).start()

    def _speak(self) -> None:
        with suppress(ValueError), socket_channel(self.socket) as channel:
            while not self._until_attached(EngineServiceStub(channel)):
                time.sleep(RETRY)

    def _until_attached(self, stub: EngineServiceStub) -> bool:
        """False if the stream breaks first."""

        def requests() -> Iterator[AttachRequest]:
            yield AttachRequest(
                protocol_version=PROTOCOL_VERSION,
                oldest_protocol_version=OLDEST_PROTOCOL_VERSION,
                session=f"{self.run}.loading",
                answers_roll_calls=True,
                events=[Event(loading=self._entry)],
            )
            ended.wait()

        ended = threading.Event()
        try:
            for message in stub.Attach(requests(), wait_for_ready=True):
                for order in message, *message.more:
                    # After the welcome, only a sidecar that knows of `loading` says more.
                    self.may_have_attached = not order.HasField("assignment")
                    if order.warm:
                        return True
        except grpc.RpcError:
            pass
        finally:
            ended.set()
        return False
