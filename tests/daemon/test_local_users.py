"""Without TLS, the peer port admits those whom the Unix socket would."""

import asyncio
import os
import pwd
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from kvlink_proto import payload_hash
from kvlink_proto.address import Address
from kvlink_proto.v1.peer_pb2 import DESCRIPTOR, FetchPayloadsRequest
from kvlink_sidecar.errors import RefusalError
from kvlink_sidecar.rpc import local_users
from kvlink_sidecar.rpc.local_users import CallerGone, LocalUsers, may_open
from rig import records
from rig.processes import free_port
from rig.waiting import wait_equal
from stand_ins import attach_client, states

NOBODY = pwd.getpwnam("nobody")
METHODS = [method.name for method in DESCRIPTOR.services_by_name["PeerService"].methods]
# Its first call only makes gRPC import all that it needs, which the other user may not read.
CALL = """
import contextlib, os, sys, grpc
from kvlink_proto.channels import CHANNEL_OPTIONS
user, address, request, *methods = sys.argv[1:]
with contextlib.suppress(grpc.RpcError), grpc.insecure_channel(address, CHANNEL_OPTIONS) as first:
    list(first.unary_stream("/no.Such/Method")(b"", 30))
os.setuid(int(user))
channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
for method in methods:
    call = channel.unary_stream(f"/kvlink_proto.v1.PeerService/{method}")
    try:
        replies = call(bytes.fromhex(request), 30, [("kvlink-cluster-bin", b"default")])
        print(*(reply.hex() for reply in replies))
    except grpc.RpcError as error:
        print(error.code().name)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to call as another user")
@pytest.mark.parametrize("flags", [(), ("--insecure",)])
def test_as_another_user_a_workers_keys_come_only_if_the_socket_would_open(fleet, flags):
    node, (_, worker) = fleet.sidecar("node", *flags), states("P", records.PRODUCER)
    payload = worker.worker.payload
    request = FetchPayloadsRequest(hashes=[payload_hash(payload)]).SerializeToString().hex()

    def call(*methods, user=NOBODY.pw_uid):
        command = [sys.executable, "-c", CALL, str(user), node.address, request, *methods]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    with ExitStack() as stack:
        attach_client(stack, node, worker)
        wait_equal(lambda: payload.hex() in call("FetchPayloads", user=0), True)
        if flags:
            assert payload.hex() in call("FetchPayloads")
            return
        fleet.folder.chmod(0o755)
        assert call(*METHODS).split() == ["UNAUTHENTICATED"] * len(METHODS)
        assert node.metric("kvlink_refusals_total", cause="user") == len(METHODS)
        assert f"user {NOBODY.pw_uid} may not open {node.socket}" in node.faults()["user"]

        os.chown(node.socket, -1, NOBODY.pw_gid)
        assert payload.hex() in call("FetchPayloads")
        assert call("FetchPayloads", user=54321).split() == ["UNAUTHENTICATED"]  # It has no name.


@pytest.mark.parametrize("host", ["127.0.0.2", "localhost", "[::1]"])
def test_sidecars_of_one_user_join_on_any_loopback_address(fleet, host):
    seed = fleet.sidecar("seed", listen=f"{host}:{free_port()}")
    fleet.sidecar("joiner", join=seed)
    wait_equal(lambda: seed.states("nodes", "name"), {"seed": "alive", "joiner": "alive"})
    assert seed.metric("kvlink_refusals_total") == 0


@pytest.mark.parametrize(
    ("folder_mode", "mode", "admitted"),
    [
        (0o750, 0o660, ["owner", "member"]),
        (0o700, 0o660, ["owner"]),
        (0o755, 0o640, ["owner"]),
        (0o755, 0o666, ["owner", "member", "other"]),
    ],
)
def test_the_sockets_mode_and_its_folders_decide(fleet, folder_mode, mode, admitted):
    (path := fleet.folder / "socket").touch()
    path.chmod(mode)
    fleet.folder.chmod(folder_mode)
    user, group = path.stat().st_uid, path.stat().st_gid
    users = {"owner": (user, []), "member": (user + 1, [group]), "other": (user + 1, [])}
    assert [name for name, who in users.items() if may_open(path, *who)] == admitted
    assert not may_open(fleet.folder / "deleted", user, [group])


@pytest.fixture
def connection():
    """A connection to a port of the test's own, and the check of its caller."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        (users := LocalUsers("/nowhere")).on_bound(Address(*server.getsockname()))
        with socket.create_connection(server.getsockname()) as caller, server.accept()[0]:
            peer = f"ipv4:{Address(*caller.getsockname())}"
            yield caller, lambda: asyncio.run(users.admit(peer))


def test_a_caller_that_has_closed_its_connection_does_not_pass_for_root(connection):
    caller, admit = connection
    admit()
    caller.close()
    with pytest.raises(CallerGone):
        admit()


@pytest.mark.parametrize(
    ("name", "value"), [("_NETLINK_SOCK_DIAG", 999), ("_owner", lambda *_: None)]
)
def test_where_the_kernel_cannot_say_who_calls_nobody_is_admitted(
    connection, monkeypatch, name, value
):
    monkeypatch.setattr(local_users, name, value)
    with pytest.raises(RefusalError, match="does not say which user calls"):
        connection[1]()
