"""What an idle, linked pair costs: KVLink beside the stock connector, on real `vllm serve`."""

import sys
import time

import psutil

from rig import model
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.processes import free_port

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 60.0


def worker_of(server):
    """The process that holds the NIXL agent."""
    (worker,) = (
        p for p in server.processes() if any("libplugin_UCX" in m.path for m in p.memory_maps())
    )
    return worker


def measure(arm, prefiller, decoder, sidecars=()):
    prefiller.wait_healthy()
    decoder.wait_healthy()
    decoder.tokens(model.prompt(0), prefiller.prefill(model.prompt(0)))
    time.sleep(5)  # vLLM's workers poll their queues for a while after a step.
    assert decoder.loaded_tokens() == len(model.prompt(0))
    watched = {"prefiller's worker": worker_of(prefiller), "decoder's worker": worker_of(decoder)}
    watched |= {f"sidecar {s.name}": psutil.Process(s.process.pid) for s in sidecars}
    for process in watched.values():
        process.cpu_percent()
    time.sleep(SECONDS)
    for name, process in watched.items():
        megabytes = process.memory_info().rss / 1e6
        print(f"{arm:8}{name:20}{process.cpu_percent():6.1f}% of a core {megabytes:6.0f} MB")


def stock(fleet, model_dir, name, role):
    transfer = transfer_config(name, role, socket="", module=None)
    port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return fleet.serve(name, model_dir, transfer, env=port, plain=True)


with Fleet() as scratch:
    model_dir = model.write_model(scratch.folder)
    with Fleet() as fleet:
        node_p = fleet.sidecar("p")
        node_d = fleet.sidecar("d", join=node_p)
        measure(
            "kvlink",
            fleet.serve(
                "P", model_dir, transfer_config("P", "kv_producer", node_p.socket), plain=True
            ),
            fleet.serve(
                "D", model_dir, transfer_config("D", "kv_consumer", node_d.socket), plain=True
            ),
            [node_p, node_d],
        )
    with Fleet() as fleet:
        measure(
            "stock",
            stock(fleet, model_dir, "P", "kv_producer"),
            stock(fleet, model_dir, "D", "kv_consumer"),
        )
