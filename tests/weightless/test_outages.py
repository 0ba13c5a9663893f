"""Sidecars and engines that are killed, frozen and restarted."""

import os
import signal
from functools import partial
from random import Random

import psutil
import pytest

from rig import calls
from rig.engines import assert_loaded
from rig.model import prompt
from rig.traffic import Seat, Traffic, lasting, until
from rig.waiting import wait_equal

RELEASES = "kvlink_lease_releases_total"


def test_requests_go_on_without_sidecars_which_then_catch_up(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    decoder.host.call(calls.watch_loads)
    for node in nodes:
        node.process.kill()

    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    wait_equal(prefiller.used_blocks, 0)  # By NIXL's route alone.
    held = prefiller.prefill(prompt(2), request_id="held")

    for node in nodes:
        node.start()
    wait_equal(lambda: node_d.states("engines", "engine_id"), {"P": "ready", "D": "ready"})
    wait_equal(lambda: node_p.states("leases", "request_id"), {"held": "held"})
    assert node_d.links() == [("D", "P", "ready")]
    assert_loaded(decoder.run(prompt(2), held), prompt(2))
    wait_equal(lambda: node_p.metric(RELEASES, cause="read"), 2)
    wait_equal(lambda: node_d.metric("kvlink_reads_total", result="ok"), 2)
    assert decoder.host.call(calls.loads) == []


def test_no_request_notices_a_sidecars_outage_under_load(weightless, nodes):
    node_p, node_d = nodes
    prefiller = Seat("P", partial(weightless.prefiller, node_p))
    decoders = [
        Seat(policy, partial(weightless.decoder, node_d, policy, extra={"policy": policy}), policy)
        for policy in ("fail", "recompute")
    ]
    traffic = Traffic([prefiller], decoders, Random(1))

    def whole():
        ready = dict.fromkeys(["P", "fail", "recompute"], "ready")
        return all(node.status() and node.states("engines", "engine_id") == ready for node in nodes)

    def outages():
        for fate in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            for victims in ([node_p], [node_d], nodes):
                for node in victims:
                    node.process.signal(fate)
                if fate == signal.SIGSTOP and victims == [node_p]:  # Long enough for a verdict.
                    yield from until(lambda: node_d.metric("kvlink_nodes", state="dead"))
                yield from traffic.more(100)
                for node in victims:
                    if fate == signal.SIGSTOP:
                        node.process.signal(signal.SIGCONT)
                    else:
                        yield from until(lambda node=node: node.process.popen.poll() is not None)
                        node.launch()
                yield from until(whole)

        # The prefiller's sidecar comes back where its workers cannot find it for 10 s.
        node_p.process.kill()
        usual, node_p.socket = node_p.socket, f"{node_p.socket}.hidden"
        node_p.launch()
        yield from until(lambda: "P" not in node_d.states("engines", "engine_id"))
        yield from lasting(10)
        assert node_p.rows("agents") == []
        os.unlink(usual)
        os.symlink(node_p.socket, usual)
        yield from until(whole)

    traffic.run(outages())
    traffic.drain()

    loaded = traffic.counts["loaded"]
    assert loaded == traffic.counts["requests"]
    wait_equal(prefiller.engine.used_blocks, 0)
    wait_equal(lambda: node_p.metric(RELEASES, cause="read"), loaded)
    wait_equal(lambda: node_d.metric("kvlink_reads_total", result="ok"), loaded)
    assert node_d.metric("kvlink_handshakes_total") == len(decoders)
    assert node_p.rows("leases") == []


@pytest.mark.parametrize("side", ["prefiller", "decoder"])
def test_twenty_restarts_under_load(weightless, nodes, side):
    """With the same and with a new engine id, on the same and on another node."""
    node_p, node_d = nodes

    def seat(start, name, node, **extra):
        def start_at(engine_id=name, sidecar=node, **options):
            return start(sidecar, engine_id, extra=extra, **options)

        return Seat(name, start_at, extra.get("policy", "fail"))

    # A lease whose request was lost on the way to a killed decoder can only run out.
    prefiller = seat(weightless.prefiller, "P", node_p, kv_lease_duration=6)
    decoders = [
        seat(weightless.decoder, policy, node_d, policy=policy, kv_lease_duration=6)
        for policy in ("fail", "recompute")
    ]
    traffic = Traffic([prefiller], decoders, Random(1))

    def link_states():
        return [state for node in nodes for *_, state in node.links()]

    def restarts():
        for number in range(20):
            yield from traffic.more(20)
            victim = prefiller if side == "prefiller" else decoders[number // 4 % 2]
            victim.kill()
            engine_id = f"new-{number}" if number % 2 else victim.name
            yield from victim.start_again(engine_id=engine_id, sidecar=nodes[number // 2 % 2])
            yield from until(lambda: link_states() == ["ready", "ready"])
        yield from traffic.more(20)

    traffic.run(restarts())
    traffic.drain()

    assert [decoder.engine.remote_agents() for decoder in decoders] == [1, 1]
    for one in (prefiller, *decoders):
        wait_equal(one.engine.used_blocks, 0)


def test_an_engine_that_is_killed_while_its_sidecar_is_down_is_still_unloaded(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    node_p.process.kill()
    wait_equal(lambda: node_d.states("engines", "engine_id")["P"], "unreachable")
    assert node_d.links() == [("D", "P", "ready")]

    prefiller.host.kill()
    wait_equal(node_d.links, [])
    assert decoder.remote_agents() == 0


def test_200_prefillers_come_and_go_and_leave_nothing_behind(weightless):
    node_p = weightless.sidecar("node-p")
    node_d = weightless.sidecar("node-d", join=node_p)
    decoder = weightless.decoder(node_d)
    watched = [
        psutil.Process(p) for p in (decoder.host.pid, node_d.process.pid, node_p.process.pid)
    ]

    def come_and_go(batches):
        for batch in batches:
            host = weightless.host()
            prefillers = [
                weightless.prefiller(node_p, f"P{batch}-{n}", host=host) for n in range(10)
            ]
            assert decoder.remote_agents() == 10
            for number, prefiller in enumerate(prefillers):
                tokens = prompt(f"{batch}-{number}", 20)
                assert_loaded(decoder.run(tokens, prefiller.prefill(tokens)), tokens)
            prefillers[0].stop()
            host.kill()
            wait_equal(node_d.links, [])
        decoder.host.call(calls.collect_garbage)
        assert decoder.remote_agents() == 0
        assert decoder.remote_engines() == 0

        # The sidecars now have a channel each way, for payloads and notices.
        wait_equal(
            lambda: [p.num_fds() - n for p, n in zip(watched, descriptors, strict=True)], [0, 2, 2]
        )

    descriptors = [process.num_fds() for process in watched]
    come_and_go(range(1))  # The baseline has what any use leaves, such as each thread's pools.
    memory = [process.memory_info().rss for process in watched]
    come_and_go(range(1, 21))
    grown = [p.memory_info().rss - before for p, before in zip(watched, memory, strict=True)]
    print("bytes grown in the worker and the two sidecars:", grown)
    assert max(grown) < 4 << 20
    assert [*node_d.states("engines", "engine_id")] == ["D"]
