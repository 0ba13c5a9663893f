"""KVLink's defaults for UCX. tests/weightless/test_connections.py shows that UCX obeys."""

import pytest

from kvlink_connector.nixl import ucx_settings
from kvlink_proto import transports

RECEIVED = "UCX_TCP_RX_SEG_SIZE"


def test_ucx_sleeps_on_its_lock_by_default():
    ucx_settings.apply(environment := {})
    assert environment["UCX_USE_MT_MUTEX"] == "y"


def test_a_users_own_settings_stand():
    own = {"UCX_TCP_CONN_NB": "n", "UCX_USE_MT_MUTEX": "n", "UCX_TCP_TX_SEG_SIZE": "8k"}
    ucx_settings.apply(environment := dict(own))
    assert environment.items() >= own.items()


@pytest.mark.parametrize("size", ["8k", "8K", "63kb", "32KB", "65535", "4096b", " 8 k"])
def test_a_buffer_that_a_peers_segment_would_overrun_is_enlarged(size, caplog):
    ucx_settings.apply(environment := {RECEIVED: size})
    assert environment[RECEIVED] == environment["UCX_TCP_TX_SEG_SIZE"] == "64k"
    assert RECEIVED in caplog.text


@pytest.mark.parametrize("size", ["64k", "65536", "128KB", "1m", None])
def test_one_that_is_large_enough_is_left_alone(size, caplog):
    """Also one that is not set here, as a file of UCX's may have a larger one."""
    ucx_settings.apply(environment := {RECEIVED: size} if size else {})
    assert (environment.get(RECEIVED), caplog.messages) == (size, [])


CACHE, READS = "UCX_CUDA_IPC_CACHE", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A GPU on 16 lanes of PCIe 4. Returns a call that adds an RDMA port."""

    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")

    def add_port(rate="200", state="4: ACTIVE", device_file="uverbs0"):
        write("class/mlx5_0/ports/1/rate", f"{rate} Gb/sec (4X HDR)")
        write("class/mlx5_0/ports/1/state", state)
        write(f"dev/{device_file}")

    write("nvidiactl")
    write("gpus/0000:17:00.0/max_link_speed", "16.0 GT/s PCIe")
    write("gpus/0000:17:00.0/max_link_width", "16")
    for name, path in {"GPU_DRIVER": "nvidiactl", "GPUS": "gpus", "VERBS": "dev"}.items():
        monkeypatch.setattr(ucx_settings, name, tmp_path / path)
    monkeypatch.setattr(transports, "RDMA_DEVICES", tmp_path / "class")
    monkeypatch.setattr(ucx_settings.ucx_patch, "loaded_plugins", set)
    return add_port


@pytest.mark.parametrize(
    ("port", "given", "reads"),
    [
        (None, {}, "on"),
        (None, {READS: "auto"}, "auto"),
        ({}, {}, None),
        ({}, {"UCX_TLS": "rc_x,cuda", "UCX_NET_DEVICES": "eth0, mlx5_0:1"}, None),
        ({}, {"UCX_TLS": "^tcp"}, None),
        ({"rate": "100"}, {}, "on"),
        ({"state": "1: DOWN"}, {}, "on"),
        ({"device_file": "none"}, {}, "on"),
        ({}, {"UCX_NET_DEVICES": "eth0,mlx5_01:1"}, "on"),
        ({}, {"UCX_TLS": "tcp,cuda_ipc,cuda_copy"}, "on"),
        ({}, {"UCX_TLS": "^ib"}, "on"),
    ],
)
def test_reads_take_cuda_ipc_unless_rdma_is_there_and_as_fast(machine, port, given, reads):
    if port is not None:
        machine(**port)
    ucx_settings.apply(environment := dict(given))
    assert (environment.get(READS), environment[CACHE]) == (reads, "n")


def test_without_a_gpu_ucx_gets_no_variable_to_warn_of(machine):
    ucx_settings.GPU_DRIVER.unlink()
    ucx_settings.apply(environment := {})
    assert not {CACHE, READS} & environment.keys()


@pytest.mark.parametrize(
    ("given", "for_reading", "for_serving"),
    [
        ({}, False, False),
        ({"UCX_TLS": "rc,cuda"}, False, False),
        ({"UCX_TLS": "^ib"}, False, False),
        ({"UCX_TLS": "tcp,cuda_copy"}, True, True),
        ({"UCX_TLS": "^cuda_ipc"}, True, True),
        ({READS: "OFF"}, True, False),
    ],
)
def test_the_settings_that_forbid_cuda_ipc(given, for_reading, for_serving):
    found = [ucx_settings.forbid_cuda_ipc(given, reads) for reads in (True, False)]
    assert found == [for_reading, for_serving]
