"""vLLM's own ZMQ side channel, for fleets in which some engines run the stock connector."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import msgspec
import zmq

from kvlink_connector.links.thread import Links
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.stock.params import StockPeer
from kvlink_connector.wire.messages import Payload
from kvlink_connector.wire.region import Region
from kvlink_proto.v1.engine_pb2 import Connect, RankPayload

QUERY = b"get_meta_msg"
# A key in our answers that stock ignores. It keeps our own decoders from reading us unfenced.
MARK = "kvlink"
MAX_QUERY_BYTES = 1024
MAX_ANSWER_BYTES = 2 << 20
MAX_DIALS = 64
POLL_MS = 100


@contextlib.contextmanager
def _socket(kind: int, host: str, limit: int) -> Iterator["zmq.Socket[bytes]"]:
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, limit, ":" in host
        yield socket


def _endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class Listener:
    """Gives stock decoders our payloads. It must run in the scheduler, whose clock they ask for."""

    def __init__(self, host: str, port: int) -> None:
        self._answers: dict[tuple[int, int], bytes] = {}
        self._warnings = RateLimitedWarnings()
        self._stopping = threading.Event()
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(_socket(zmq.ROUTER, host, MAX_QUERY_BYTES))
            try:
                self._socket.bind(_endpoint(host, port))
            except zmq.ZMQError as error:
                raise OSError(
                    f"cannot listen for stock decoders on {_endpoint(host, port)}: "
                    f"{zmq.strerror(error.errno or 0)}. Set VLLM_NIXL_SIDE_CHANNEL_HOST and _PORT"
                ) from None
            self._close = stack.pop_all().close
        self._thread = threading.Thread(target=self._run, name="kvlink-side-channel", daemon=True)
        self._thread.start()

    def serve(self, payloads: Mapping[tuple[int, int], bytes]) -> None:
        self._answers = {
            ranks: msgspec.msgpack.encode(msgspec.msgpack.decode(payload) | {MARK: True})
            for ranks, payload in payloads.items()
        }

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._close()

    def _run(self) -> None:
        while not self._stopping.is_set():
            if self._socket.poll(POLL_MS):
                caller, *_, query = self._socket.recv_multipart()
                clock = msgspec.msgpack.encode(time.perf_counter())
                self._socket.send_multipart([caller, b"", self._answer(query), clock])

    def _answer(self, query: bytes) -> bytes:
        try:
            word, pp_rank, tp_rank = msgspec.msgpack.decode(query, type=tuple[bytes, int, int])
            if word == QUERY:
                return self._answers[pp_rank, tp_rank]
        except (msgspec.DecodeError, KeyError):
            pass
        self._warnings.warn("junk", "KVLink: the side channel cannot answer %r", query[:64])
        return b""  # The caller then fails at once.


class Dialler:
    """Fetches from each stock prefiller on its own thread, so a silent one delays no other."""

    def __init__(self) -> None:
        self._dials: dict[StockPeer, threading.Thread] = {}
        self._deadlines: dict[threading.Thread, float] = {}
        self._stopping = threading.Event()

    def dial(self, peer: StockPeer, deadline: float, links: Links) -> None:
        """Calls must not overlap. Past MAX_DIALS a lookup just runs out."""
        for ended in [each for each, thread in self._dials.items() if not thread.is_alive()]:
            del self._deadlines[self._dials.pop(ended)]
        if thread := self._dials.get(peer):
            self._deadlines[thread] = deadline
        elif len(self._dials) < MAX_DIALS:
            thread = threading.Thread(
                target=self._run, args=[peer, links], name="kvlink-dial", daemon=True
            )
            self._dials[peer], self._deadlines[thread] = thread, deadline
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in list(self._dials.values()):
            thread.join()

    def _run(self, peer: StockPeer, links: Links) -> None:
        order = Connect(engine_id=peer.engine_id, incarnation=peer.key, on_request=True)
        started = time.monotonic()
        try:
            order.payloads.extend(self._fetch(peer))
        except Exception as error:  # Anything may answer at an address that a request names.
            where = _endpoint(peer.host, peer.port)
            links.on_refusal(peer.key, f"no handshake with {where}: {error}")
            return
        order.lookup_seconds = time.monotonic() - started
        links.on_connect(order)

    def _fetch(self, peer: StockPeer) -> list[RankPayload]:
        payloads = []
        with _socket(zmq.REQ, peer.host, MAX_ANSWER_BYTES) as socket:
            socket.connect(_endpoint(peer.host, peer.port))
            for pp_rank, tp_rank in product(range(peer.pp_size), range(peer.tp_size)):
                socket.send(msgspec.msgpack.encode((QUERY, pp_rank, tp_rank)))
                while not socket.poll(POLL_MS):
                    deadline = self._deadlines[threading.current_thread()]
                    if self._stopping.is_set() or time.monotonic() >= deadline:
                        raise TimeoutError("it does not answer")
                answer, clock = socket.recv_multipart()
                # The clock was read before the answer came, so leases seem to end late by the
                # time that it took to get here: far less than vLLM's margin.
                offset = msgspec.msgpack.decode(clock, type=float) - time.perf_counter()
                payload = msgspec.msgpack.encode(_wrap(peer, answer, offset))
                payloads.append(RankPayload(pp_rank=pp_rank, tp_rank=tp_rank, payload=payload))
        return payloads


def _wrap(peer: StockPeer, answer: bytes, clock_offset: float) -> Payload:
    """With no fence table to probe, a probe reads the first bytes of the KV cache."""
    outer: dict[str, Any] = msgspec.msgpack.decode(answer, type=dict)
    if MARK in outer:
        raise ValueError(f"it runs KVLink, so its params must keep their {MARK!r} key")
    metadata = msgspec.msgpack.decode(outer["agent_metadata_bytes"])
    if metadata["engine_id"] != peer.engine_id:
        raise ValueError(f"it is engine {metadata['engine_id']!r}, not {peer.engine_id!r}")
    address, memory = metadata["kv_caches_base_addr"][0], metadata["region_mem_types"][0]
    return Payload(
        vllm=answer,
        dcp_size=peer.dcp_size,
        fence_address=address,
        fence_slots=0,
        family=f"stock {peer.engine_id}",
        sample=Region(address, metadata["block_lens"][0], memory, metadata["device_id"]),
        memory=memory,
        device=metadata["device_id"],
        clock_offset=clock_offset,
    )
