"""How long the transport keeps a read to a peer that is cut off. Needs root. UCX_* vary it."""

import time

from rig import calls
from rig.engines import RELEASES
from rig.fleet import Fleet, fork_server
from rig.model import prompt
from rig.namespace import namespace
from rig.waiting import wait_for

with fork_server(RELEASES[-1]) as server, Fleet(server) as fleet, namespace() as network:
    node, hosts = fleet.sidecar("node"), (fleet.host(), fleet.host())
    for host in hosts:
        host.call(calls.enter_network, network.name)
    prefiller, decoder = fleet.prefiller(node, host=hosts[0]), fleet.decoder(node, host=hosts[1])
    params = prefiller.prefill(prompt(0))
    network.cut()
    started, request = time.monotonic(), decoder.send(prompt(0), params)
    result = wait_for(lambda: decoder.result(request), "the transport to give up", 3600)
    print(f"the request ended in {result['finish']!r} after {time.monotonic() - started:.0f} s")
