"""Ray's executor, with the scheduler on one node and each of two ranks on another."""

import os
import secrets

import pytest

from rig import forking_vllm, ray_platform
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.namespace import namespace
from rig.pairs import EXACT, check_pair
from rig.processes import BIN, BUILT_VLLM, vllm_environment
from rig.waiting import wait_for

pytestmark = pytest.mark.timeout(1200)
HOSTS = ["10.0.0.1", "10.0.0.2"]


@pytest.mark.skipif(bool(BUILT_VLLM), reason="with a device visible, vLLM refuses PyPI's Triton")
def test_a_prefiller_under_ray_spans_two_nodes(tiny_model):
    forking_vllm.context()  # Later tests fork from it too, so it starts outside this network.
    # Ray listens on every address that it finds, so it gets a network of its own.
    with namespace() as network, network.entered(), Fleet() as fleet:
        head = fleet.sidecar("scheduler")
        node_d = fleet.sidecar("node-d", join=head)
        plugin = ray_platform.install(fleet.folder / "plugin")
        shared = {
            "CUDA_VISIBLE_DEVICES": "0",  # Ray counts these, and the CPU build uses none.
            "PYTHONPATH": f"{vllm_environment()['PYTHONPATH']}{os.pathsep}{plugin}",
            "RAY_ADDRESS": f"{HOSTS[0]}:6379",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": str(fleet.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "VLLM_TARGET_DEVICE": "empty",  # `cpu` would pass the plugin over.
        }
        for number, host in enumerate(HOSTS):
            network.ip(f"address add {host}/32 dev lo")
            sidecar = fleet.sidecar(f"ray-{number}", join=head)
            role = (
                ("--head", "--include-dashboard=false")
                if number == 0
                else ("--address", shared["RAY_ADDRESS"])
            )
            raylet = fleet.run(
                f"raylet-{number}",
                [
                    *(BIN / "ray", "start", "--block", *role, "--node-ip-address", host),
                    *("--num-cpus=1", "--num-gpus=1", f"--object-store-memory={80 << 20}"),
                ],
                # A path of its own stands in for the default one on another machine.
                vllm_environment(**shared, VLLM_HOST_IP=host, KVLINK_SOCKET=sidecar.socket),
            )
            wait_for(
                lambda r=raylet: r.check_running() or "Ray runtime started" in r.log, timeout=200
            )

        prefiller = fleet.serve(
            *("P", tiny_model, transfer_config("P", "kv_producer", None, kv_lease_duration=3600)),
            flags=(*EXACT, "-tp", 2, "--distributed-executor-backend", "ray"),
            env=shared | {"VLLM_HOST_IP": HOSTS[0], "KVLINK_SOCKET": head.socket},
            plain=True,
        )
        transfer = transfer_config("D", "kv_consumer", node_d.socket, policy="recompute")
        inside = {"RIG_NETWORK": network.name}
        decoder = fleet.serve("D", tiny_model, transfer, flags=EXACT, env=inside)
        decoder.wait_healthy()
        prefiller.wait_healthy()

        assert node_d.links() == [("D", "P", "ready")]
        listed = {row["engine_id"]: row["nodes"] for row in node_d.rows("engines")}
        assert listed["P"] == ["ray-0", "ray-1", "scheduler"]
        check_pair(prefiller, head, decoder, node_d)
        assert node_d.metric("kvlink_handshakes_total", trigger="request") == 0
