"""`python -m kvlink_connector.selfcheck`."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack

import click
import msgspec
import torch
from rich.filesize import decimal

from kvlink_connector.links.table import CLOSED, CONNECTING, READY, Link
from kvlink_connector.selfcheck.sides import (
    BLOCK_BYTES,
    LAYER_BYTES,
    TOKEN,
    CheckFailed,
    Decoder,
    Prefiller,
    pattern,
    until,
)
from kvlink_connector.wire.digest import Proof, seal
from kvlink_proto.transports import NO_CUDA_IPC, TCP
from kvlink_proto.v1.engine_pb2 import Connect, LinkReport, Measure, Measured, RankPayload

KERNEL_CYCLES = 1 << 31  # About a second.
MEMORY_BACK_WITHIN = 1.0


@click.command()
@click.option("--device", default="cuda", show_default=True, help="For KV: cuda, cuda:N or cpu.")
@click.option("--backend", default="UCX", show_default=True, help="NIXL's.")
@click.option(
    "--megabytes",
    type=click.IntRange(1),
    default=2048,
    show_default=True,
    help="Of each prefiller's KV, and of the scattered read.",
)
def main(device: str, backend: str, megabytes: int) -> None:
    """Link three processes on one device, as KVLink links a decoder to two prefillers."""
    try:
        torch.empty(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise click.ClickException(f"torch cannot use {device!r}: {error}") from None
    backend, megabytes = backend.upper(), max(megabytes, BLOCK_BYTES >> 20)
    try:
        with ExitStack() as stack:
            decoder = Decoder(device, backend)
            stack.callback(decoder.agent.close)
            stack.callback(decoder.links.stop)
            # UCX keeps the first prefiller on a GPU mapped in any case, so the second is tried.
            keys = "first prefiller", "second prefiller"
            first, second = prefillers = [Prefiller(k, device, backend, megabytes) for k in keys]
            for prefiller in prefillers:
                stack.callback(prefiller.process.kill)
            _link(decoder, first)
            for line in _checks(decoder, second):
                click.echo(f"ok  {line}")
    except (CheckFailed, ConnectionError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo("all checks passed")


def _checks(decoder: Decoder, prefiller: Prefiller) -> Iterator[str]:
    link = _link(decoder, prefiller)
    yield f"linked to two prefillers, and probed in {link.probe_seconds * 1000:.1f} ms"
    assert link.remote is not None
    if link.transport == TCP and link.remote.ipc_obstacle:
        why, remedy = NO_CUDA_IPC[link.remote.ipc_obstacle]
        raise CheckFailed(f"KV takes TCP and not CUDA IPC: {why}; {remedy}")
    yield f"the transport is {link.transport}"
    yield from _check_reads(decoder, prefiller, link)
    decoder.links.unpin(link)

    decoder.links.measure(Measure(incarnation=link.key))
    if failure := decoder.hear(lambda said: isinstance(said, Measured), "the bandwidth").failure:
        raise CheckFailed(f"cannot measure the bandwidth: {failure}")
    yield f"the bandwidth is {decimal(round(link.bandwidth.rate.bytes_per_second))}/s"
    yield from _check_death(decoder, prefiller, link.remote.caches[0].region.size)


def _link(decoder: Decoder, prefiller: Prefiller) -> Link:
    key, payload = prefiller.key, prefiller.hear("started")
    rank = RankPayload(payload=msgspec.msgpack.encode(payload))
    decoder.links.on_connect(Connect(engine_id=key, incarnation=key, payloads=[rank]))
    report = _next_report(decoder, key)
    if report.state != READY or (link := decoder.links.pin(key)) is None:
        raise CheckFailed(f"no link: {report.reason}")
    return link


def _next_report(decoder: Decoder, key: str) -> LinkReport:
    def is_verdict(said: object) -> bool:
        return isinstance(said, LinkReport) and said.incarnation == key and said.state != CONNECTING

    report: LinkReport = decoder.hear(is_verdict, "the link")
    return report


def _check_reads(decoder: Decoder, prefiller: Prefiller, link: Link) -> Iterator[str]:
    assert link.remote is not None
    (table,), (cache,), device = link.remote.tables, link.remote.caches, decoder.blocks.device
    source, proof = cache.region, Proof(0, "digest", seal(TOKEN, "digest"))

    def fence_holds() -> bool:
        check = decoder.fence.start(table, proof)
        return until(lambda: decoder.fence.verdict(check), "the fence")

    decoder.read(table.agent, source, BLOCK_BYTES)
    if not (torch.equal(decoder.blocks, pattern(str(device))) and fence_holds()):
        raise CheckFailed("a read under a lease gave wrong bytes, or did not pass the fence")
    yield "read the right bytes, and passed the fence"
    decoder.agent.notify(table.agent, b"done")
    prefiller.hear("had the notification")
    if fence_holds():
        raise CheckFailed("a late read passed the fence")
    yield "freed the lease, and a late read failed the fence"

    by_block, by_layer = (
        1000 * min(decoder.read(table.agent, source, source.size, piece) for _ in range(3))
        for piece in (BLOCK_BYTES, LAYER_BYTES)
    )
    yield f"a scattered read takes {by_block:.1f} ms by blocks, and {by_layer:.1f} ms by layers"

    if decoder.blocks.is_cuda:
        with torch.cuda.device(device):
            torch.cuda._sleep(KERNEL_CYCLES)
            seconds = sum(decoder.read(table.agent, source, BLOCK_BYTES) for _ in range(2))
            if torch.cuda.current_stream().query():
                raise CheckFailed(f"reads waited {seconds:.2f} s for the decoder's running kernel")
            torch.cuda.synchronize()
        yield f"two reads beside a running kernel took {seconds * 1000:.1f} ms"


def _check_death(decoder: Decoder, prefiller: Prefiller, size: int) -> Iterator[str]:
    device, on_gpu = decoder.blocks.device, decoder.blocks.is_cuda
    # Its CUDA context comes back in any case, so the KV must be the larger by far.
    goal = torch.cuda.mem_get_info(device)[0] + size if on_gpu else 0
    prefiller.process.kill()
    prefiller.process.join()
    if on_gpu:
        died, what = time.monotonic(), "the dead prefiller's GPU memory"
        until(lambda: torch.cuda.mem_get_info(device)[0] >= goal or None, what, MEMORY_BACK_WITHIN)
        yield f"{what} came back in {time.monotonic() - died:.2f} s"
    decoder.links.probe(prefiller.key)
    yield f"killed the prefiller: {_next_report(decoder, prefiller.key).reason}"
    with decoder.links.table() as link_table:
        link_table.on_close(prefiller.key)
    decoder.hear(lambda said: getattr(said, "state", None) == CLOSED, "the link to close")
    yield "closed the link"


if __name__ == "__main__":
    try:
        main()
    except SystemExit as end:
        # Where rdma-core is installed, the libnl in NIXL's wheel crashes as the process exits.
        os._exit(int(end.code or 0))
