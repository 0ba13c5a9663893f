"""`python -m kvlink_connector.selfcheck`."""

import multiprocessing
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import click
import msgspec
import torch
from rich.filesize import decimal

from kvlink_connector.links.table import CLOSED, CONNECTING, READY
from kvlink_connector.nixl.sampler import SCRATCH_BYTES
from kvlink_connector.selfcheck.sides import (
    TIMEOUT,
    TOKEN,
    CheckFailed,
    Decoder,
    pattern,
    prefill,
    until,
)
from kvlink_connector.wire.digest import Proof, seal
from kvlink_connector.wire.messages import Payload
from kvlink_proto.v1.engine_pb2 import Connect, LinkReport, Measure, Measured, RankPayload

KEY = "prefiller"


@click.command()
@click.option("--device", default="cuda", show_default=True, help="For KV: cuda, cuda:N or cpu.")
@click.option("--backend", default="UCX", show_default=True, help="NIXL's.")
@click.option("--megabytes", type=click.IntRange(1), default=4096, show_default=True, help="Of KV.")
def main(device: str, backend: str, megabytes: int) -> None:
    """Link two processes on one device, as KVLink links a decoder to a prefiller."""
    try:
        torch.empty(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise click.ClickException(f"torch cannot use {device!r}: {error}") from None
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    arguments = theirs, device, backend.upper(), megabytes
    prefiller = context.Process(target=prefill, args=arguments, daemon=True)
    try:
        decoder = Decoder(device, backend.upper())
        prefiller.start()
        try:
            for line in _checks(decoder, prefiller, pipe, megabytes << 20):
                click.echo(f"ok  {line}")
        finally:
            prefiller.kill()
            decoder.links.stop()
            decoder.agent.close()
    except (CheckFailed, ConnectionError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo("all checks passed")


def _checks(decoder: Decoder, prefiller: BaseProcess, pipe: Connection, size: int) -> Iterator[str]:
    def from_prefiller(what: str) -> object:
        if pipe not in wait([pipe, prefiller.sentinel], TIMEOUT):
            raise CheckFailed(f"the prefiller has not {what}")
        return pipe.recv()

    def next_report() -> LinkReport:
        report: LinkReport = decoder.hear(
            lambda said: isinstance(said, LinkReport) and said.state != CONNECTING, "the link"
        )
        return report

    payload, links, device = from_prefiller("started"), decoder.links, decoder.blocks.device
    assert isinstance(payload, Payload)
    assert payload.sample is not None
    rank = RankPayload(payload=msgspec.msgpack.encode(payload))
    links.on_connect(Connect(engine_id=KEY, incarnation=KEY, payloads=[rank]))
    if (report := next_report()).state != READY or (link := links.pin(KEY)) is None:
        raise CheckFailed(f"no link: {report.reason}")
    yield f"linked, and probed in {report.probe_seconds * 1000:.1f} ms"
    yield f"the transport is {report.path.transport}"

    assert link.remote is not None
    (table,), proof = link.remote.tables, Proof(0, "digest", seal(TOKEN, "digest"))

    def fence_holds() -> bool:
        check = decoder.fence.start(table, proof)
        return until(lambda: decoder.fence.verdict(check), "the fence")

    read = decoder.agent.read_region(table.agent, payload.sample, decoder.region, SCRATCH_BYTES)
    until(lambda: read.done() or None, "the KV")
    if not (torch.equal(decoder.blocks, pattern(str(device))) and fence_holds()):
        raise CheckFailed("a read under a lease gave wrong bytes, or did not pass the fence")
    yield "read the right bytes, and passed the fence"
    decoder.agent.notify(table.agent, b"done")
    from_prefiller("had the notification")
    if fence_holds():
        raise CheckFailed("a late read passed the fence")
    yield "freed the lease, and a late read failed the fence"
    links.unpin(link)

    links.measure(Measure(incarnation=KEY))
    if failure := decoder.hear(lambda said: isinstance(said, Measured), "the bandwidth").failure:
        raise CheckFailed(f"cannot measure the bandwidth: {failure}")
    yield f"the bandwidth is {decimal(round(link.bandwidth.rate.bytes_per_second))}/s"

    free_before = torch.cuda.mem_get_info(device)[0] if decoder.blocks.is_cuda else None
    prefiller.kill()
    prefiller.join()
    links.probe(KEY)
    yield f"killed the prefiller: {next_report().reason}"
    with links.table() as link_table:
        link_table.on_close(KEY)
    decoder.hear(lambda said: getattr(said, "state", None) == CLOSED, "the link to close")
    yield "closed the link"
    if free_before is not None:
        # Its CUDA context comes back in any case, so the KV must be the larger by far.
        goal = free_before + size
        until(lambda: torch.cuda.mem_get_info(device)[0] >= goal or None, "its GPU memory")
        yield "its GPU memory came back"


if __name__ == "__main__":
    try:
        main()
    except SystemExit as end:
        # Where rdma-core is installed, the libnl in NIXL's wheel crashes as the process exits.
        os._exit(int(end.code or 0))
