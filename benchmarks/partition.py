"""How long a request waits for a read from a prefiller that is frozen or cut off. Needs root."""

import signal
import time

from rig import calls
from rig.engines import RELEASES, load
from rig.fleet import Fleet, fork_server
from rig.model import prompt
from rig.namespace import namespace
from rig.waiting import wait_equal

with fork_server(RELEASES[-1]) as server, Fleet(server) as fleet, namespace() as network:
    node, hosts = fleet.sidecar("node"), (fleet.host(), fleet.host())
    for host in hosts:
        host.call(calls.enter_network, network.name)
    prefiller, decoder = fleet.prefiller(node, host=hosts[0]), fleet.decoder(node, host=hosts[1])
    for fault in "frozen", "cut off":
        params = prefiller.prefill(tokens := prompt(fault))
        hosts[0].signal(signal.SIGSTOP) if fault == "frozen" else network.cut()
        started, finish = time.monotonic(), decoder.run(tokens, params)["finish"]
        print(f"{fault}: the request ended in {finish!r} after {time.monotonic() - started:.1f} s")
        hosts[0].signal(signal.SIGCONT) if fault == "frozen" else network.mend()
        started = time.monotonic()
        wait_equal(node.links, [("D", "P", "ready")])
        print(f"  the link was ready {time.monotonic() - started:.1f} s after the fault's end")
        load(prefiller, decoder, f"after {fault}")
