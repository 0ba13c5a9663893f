"""Wrong bytes that no fence could see, since the lease holds throughout."""

import pytest

from rig import calls
from rig.engines import assert_loaded, load
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal

LATER_READS = 4


@newest_only
@pytest.mark.parametrize(
    "threads",
    [{}, {"num_threads": 8}, {"ucx_backend_params": {"num_threads": 4}}],
    ids=["default", "num_threads", "ucx_backend_params"],
)
def test_a_read_whose_connection_broke_writes_nothing_later(weightless, nodes, threads):
    node_p, node_d = nodes
    source = weightless.prefiller(node_p, "source")
    decoder = weightless.decoder(node_d, faulty=True, extra=threads)
    decoder.faults.on("long-reads")
    load(source, decoder, "first")

    params = source.prefill(long := prompt(1, 2000))
    decoder.faults.on("break-connection")
    assert decoder.run(long, params)["finish"] == "error"
    painted = decoder.paint_free_blocks()

    # Replies that wait in a socket are copied when its thread next has work.
    other = weightless.prefiller(node_p, "other")
    for seed in range(LATER_READS):
        short = prompt(seed, 20)
        assert_loaded(decoder.run(short, other.prefill(short)), short)
    assert decoder.overwritten(painted) <= LATER_READS  # Each of those has used one block.


def test_only_the_reads_from_a_prefiller_of_another_layout_are_permuted(weightless, nodes):
    def host(layout):
        (host := weightless.host()).call(calls.use_kv_layouts, layout)
        return host

    node_p, node_d = nodes
    same = weightless.prefiller(node_p, "same", host=host("LBNHC"))
    decoder = weightless.decoder(node_d, host=host("LBNHC"), faulty=True, extra={"permute": True})
    load(same, decoder, 0)
    other = weightless.prefiller(node_p, "other", host=host("LBHNC"))
    wait_equal(node_d.links, [("D", "other", "ready"), ("D", "same", "ready")])
    load(same, decoder, 1)
    load(other, decoder, 2)

    decoder.faults.on("hold-reads")  # So that reads of both kinds end in one step.
    offers = {
        seed: engine.prefill(prompt(seed)) for seed, engine in enumerate([same, other] * 3, 3)
    }
    requests = {seed: decoder.send(prompt(seed), params) for seed, params in offers.items()}
    wait_equal(decoder.reads_in_flight, len(requests))
    decoder.faults.off("hold-reads")
    for seed, request in requests.items():
        assert_loaded(decoder.wait(request), prompt(seed))
