"""How long recovery takes, on weightless engines: `faults.py [REPEATS [RELEASE]]`.

Each trial has a fleet of its own. Conditions are polled every 20 ms, which the times include.
"""

import signal
import statistics
import sys
import time

from kvlink_connector.settings import Settings
from rig.engines import RELEASES, assert_loaded
from rig.fleet import Fleet, fork_server
from rig.model import prompt
from rig.waiting import SHORTEST_PAUSE, wait_equal, wait_for

SILENT_ROUNDS = 200


class Trial:
    def __init__(self, fleet):
        self.fleet = fleet
        self.node_p = fleet.sidecar("node-p")
        self.node_d = fleet.sidecar("node-d", join=self.node_p)
        self.prefiller = fleet.prefiller(self.node_p)
        self.decoder = fleet.decoder(self.node_d, faulty=True)
        self.params = self.prefiller.prefill(prompt(0))

    def claim(self):
        request = self.decoder.send(prompt(0), self.params)
        wait_equal(lambda: self.node_p.metric("kvlink_leases", state="claimed"), 1)
        return request

    def blocks_free(self):
        return self.prefiller.used_blocks() == 0

    def unloaded(self):
        return not self.node_d.links() and self.decoder.remote_agents() == 0

    def whole(self):
        nodes, ready = (self.node_p, self.node_d), {"P": "ready", "D": "ready"}
        return (
            all(node.states("engines", "engine_id") == ready for node in nodes)
            and self.node_d.links() == [("D", "P", "ready")]
            and len(self.node_p.rows("leases")) == 1
        )


# Each of these strikes, and returns what to wait for.


def prefiller_killed(trial):
    trial.prefiller.host.kill()
    return trial.unloaded


def prefiller_killed_while_its_sidecar_is_down(trial):
    trial.node_p.process.kill()
    trial.prefiller.host.kill()
    return trial.unloaded


def prefiller_frozen_under_a_read(trial):
    trial.prefiller.host.signal(signal.SIGSTOP)
    trial.decoder.send(prompt(0), trial.params)
    return lambda: trial.node_d.links() == [("D", "P", "stalled")]


def decoder_killed(trial):
    trial.decoder.pause()
    trial.claim()
    trial.decoder.host.kill()
    return trial.blocks_free


def decoder_killed_after_one_step(trial):
    trial.decoder.faults.on("hold-reads")
    trial.decoder.send(prompt(0), trial.params)
    wait_equal(trial.decoder.reads_in_flight, 1)
    trial.decoder.host.kill()
    return trial.blocks_free


def request_for_a_long_stalled_link(trial):
    late = trial.prefiller.prefill(prompt(1))
    wait_for(prefiller_frozen_under_a_read(trial))
    time.sleep(Settings().lookup_timeout)
    request = trial.decoder.send(prompt(1), late)
    return lambda: trial.decoder.result(request)


def read_failed(trial):
    trial.decoder.faults.on("fail-reads")
    trial.decoder.send(prompt(0), trial.params)
    return trial.blocks_free


def aborted_in_the_queue(trial):
    trial.decoder.pause()
    trial.decoder.abort(trial.claim())
    return trial.blocks_free


def aborted_under_a_read(trial):
    trial.decoder.faults.on("hold-reads")
    trial.decoder.abort(trial.claim())
    return trial.blocks_free


def rejected_by_the_api(trial):
    trial.decoder.send([0], trial.params, abort_immediately=True)
    return trial.blocks_free


def back_from_kill(trial, nodes):
    """The clock starts when the last of them answers on its socket."""
    for node in nodes:
        node.process.kill()
    time.sleep(6)
    for node in nodes:
        node.launch()
    for node in nodes:
        wait_for(node.status)
    return trial.whole


def seeds_sidecar_restarted(trial):
    return back_from_kill(trial, [trial.node_p])


def both_sidecars_restarted(trial):
    return back_from_kill(trial, [trial.node_p, trial.node_d])


def sidecar_thawed(trial):
    trial.node_p.process.signal(signal.SIGSTOP)
    wait_for(lambda: trial.node_d.metric("kvlink_nodes", state="dead"))
    trial.node_p.process.signal(signal.SIGCONT)
    return trial.whole


FAULTS = [
    *(prefiller_killed, prefiller_killed_while_its_sidecar_is_down, prefiller_frozen_under_a_read),
    *(request_for_a_long_stalled_link, decoder_killed_after_one_step),
    *(decoder_killed, read_failed, aborted_in_the_queue, aborted_under_a_read, rejected_by_the_api),
    *(seeds_sidecar_restarted, both_sidecars_restarted, sidecar_thawed),
]


def recovery_time(server, fault):
    with Fleet(server) as fleet:
        recovered = fault(Trial(fleet))
        started = time.monotonic()
        wait_for(recovered, longest_pause=SHORTEST_PAUSE)
        return time.monotonic() - started


def beside_silent_prefillers(server):
    """Two decoders take turns at one healthy prefiller. One of them has three reads stuck."""
    with Fleet(server) as fleet:
        trial, host = Trial(fleet), fleet.host()
        silent = [fleet.prefiller(trial.node_p, f"silent-{n}", host=host) for n in range(3)]
        decoders = {name: fleet.decoder(trial.node_d, name) for name in ("none", "three")}
        offers = [prefiller.prefill(prompt(seed)) for seed, prefiller in enumerate(silent)]
        host.signal(signal.SIGSTOP)
        for seed, params in enumerate(offers):
            decoders["three"].send(prompt(seed), params)
        times = {name: [] for name in decoders}
        for number in range(SILENT_ROUNDS):
            for name, decoder in decoders.items():
                tokens = prompt(f"{name}{number}")
                request = decoder.send(tokens, trial.prefiller.prefill(tokens))
                assert_loaded(result := decoder.wait(request), tokens)
                times[name].append(result["finished_at"] - result["submitted_at"])
        assert decoders["three"].reads_in_flight() == 3
    for name, seconds in times.items():
        median, worst = statistics.median(seconds) * 1000, max(seconds) * 1000
        print(f"healthy request, {name} silent: median {median:.1f} ms, worst {worst:.1f} ms")


def main(repeats="5", release=RELEASES[-1]):
    with fork_server(release) as server:
        print(f"vLLM {release}: median and worst of {repeats}, in seconds")
        for fault in FAULTS:
            seconds = [recovery_time(server, fault) for _ in range(int(repeats))]
            name = fault.__name__.replace("_", " ")
            print(f"{name:45}{statistics.median(seconds):6.2f}{max(seconds):6.2f}", flush=True)
        beside_silent_prefillers(server)


main(*sys.argv[1:])
