"""NIXL's LIBFABRIC plugin, which EFA needs, on libfabric's TCP provider. `make test-libfabric`."""

import signal

import pytest

from rig import calls
from rig.engines import assert_computed, load
from rig.marks import newest_only
from rig.model import prompt
from rig.namespace import lan
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only
ON_LIBFABRIC = "--agent-backends", "LIBFABRIC"


@pytest.fixture
def node(weightless):
    with lan(1) as (machine,):  # The plugin cannot use loopback.
        weightless.place = machine
        yield weightless.sidecar("node", *ON_LIBFABRIC)


def test_kv_moves_and_no_read_waits_for_the_progress_delay(weightless, node):
    prefiller, decoder = weightless.prefiller(node), weightless.decoder(node)
    assert [(row["state"], row["transport"]) for row in node.rows("links")] == [("ready", "tcp")]
    listed = [(row["backends"], row["progress_delay_seconds"]) for row in node.rows("agents")]
    assert listed == [(["LIBFABRIC"], 0)] * 2
    load(prefiller, decoder, 1)
    wait_equal(prefiller.used_blocks, 0)
    assert node.tool("measure")[0]["bytes_per_second"] > 0


def test_a_link_can_be_made_more_often_than_the_plugin_can_load_agents(weightless, node):
    prefiller, decoder = weightless.prefiller(node), weightless.decoder(node)
    for _ in range(300):
        wait_for(lambda: decoder.host.call(calls.close_links))
    load(prefiller, decoder, 1)


def test_a_probe_that_is_abandoned_can_land_later(weightless, node):
    prefiller, decoder = weightless.prefiller(node), weightless.decoder(node)
    prefiller.host.signal(signal.SIGSTOP)
    wait_equal(node.links, [("D", "P", "stalled")])
    decoder.host.call(calls.close_links, whatever_their_state=True)
    wait_equal(lambda: decoder.host.call(calls.abandoned_reads), 1)
    prefiller.host.signal(signal.SIGCONT)
    wait_equal(node.links, [("D", "P", "ready")])
    load(prefiller, decoder, 1)


def test_a_decoder_that_is_short_of_loads_keeps_them_for_requests(weightless, node):
    weightless.prefiller(node, "first", host=(shared := weightless.host()))
    (host := weightless.host()).call(calls.allow_loads_ahead, 1)
    decoder = weightless.decoder(node, host=host)
    wait_for(lambda: "linking only on request now" in weightless.engine_log)
    second = weightless.prefiller(node, "second", host=shared)
    assert node.links() == [("D", "first", "ready")]
    load(second, decoder, 1)


@pytest.mark.parametrize("where", ["here", "on another node"])
def test_a_silent_prefiller_is_not_loaded_and_so_stops_no_decoder(weightless, node, where):
    home = node if where == "here" else weightless.sidecar("other", *ON_LIBFABRIC, join=node)
    frozen = weightless.prefiller(home)
    frozen.host.signal(signal.SIGSTOP)
    decoder = weightless.decoder(node)
    assert "the prefiller's worker does not answer" in node.faults()["fetch"]
    assert_computed(decoder.run(prompt(1), None), prompt(1))
    frozen.host.signal(signal.SIGCONT)
    wait_equal(node.links, [("D", "P", "ready")])
    load(frozen, decoder, 2)
