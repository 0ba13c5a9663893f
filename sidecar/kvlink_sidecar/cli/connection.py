"""The tool's calls to its sidecar, and what a failure of one means."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import click
import grpc

from kvlink_proto.channels import socket_channel
from kvlink_proto.v1.admin_pb2 import ListEnginesRequest
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_sidecar.text import printable

TIMEOUT = 5.0
SURVEY_TIMEOUT = 30.0  # For calls that ask other nodes.

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class NoSidecar(click.ClickException):
    """`may_return` is false if the fault is in the caller's set-up, and waiting cannot cure it."""

    def __init__(self, cause: str, remedy: str, may_return: bool = False) -> None:
        super().__init__(printable(f"{cause}: {remedy}"))
        self.cause, self.remedy, self.may_return = cause, remedy, may_return


def socket_path(context: click.Context | None = None) -> str:
    return str((context or click.get_current_context()).find_root().params["path"])


def sidecar(context: click.Context | None = None) -> AbstractContextManager[AdminServiceStub]:
    return sidecar_at(socket_path(context))


@contextmanager
def sidecar_at(path: str) -> Iterator[AdminServiceStub]:
    try:
        channel = socket_channel(path)
    except ValueError as error:
        raise NoSidecar(str(error), "give a shorter --socket") from None
    try:
        with channel:
            yield AdminServiceStub(channel)
    except grpc.RpcError as error:
        raise _explain(path, error) from None


def complete_engine(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    try:
        with sidecar(context) as stub:
            engines = stub.ListEngines(ListEnginesRequest(), timeout=1).engines
    except NoSidecar:
        return []
    # The shell inserts a completion as it is, so only ids that need no quoting are offered.
    ids = {engine.engine_id for engine in engines if engine.engine_id.startswith(begun)}
    return sorted(id_ for id_ in ids if all(c.isalnum() or c in "._-" for c in id_))


def _explain(path: str, error: grpc.RpcError) -> NoSidecar:
    """gRPC calls every failure to connect UNAVAILABLE, so ask the kernel."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except PermissionError:
            remedy = "join the group that owns it, usually kvlink"
            return NoSidecar(f"no permission to open {path}", remedy)
        except OSError:
            remedy = "start it with `systemctl start kvlink-sidecar`, or give --socket"
            has_folder = os.path.isdir(os.path.dirname(os.path.abspath(path)))
            return NoSidecar(f"no sidecar answers at {path}", remedy, may_return=has_folder)
    cause = f"the sidecar at {path} did not answer ({error.details()})"
    return NoSidecar(cause, "see `journalctl -u kvlink-sidecar`, and restart it", may_return=True)
