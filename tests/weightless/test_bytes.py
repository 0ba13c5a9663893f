"""Wrong bytes that no fence could see, since the lease holds throughout."""

import pytest

from rig.engines import assert_loaded, load
from rig.marks import newest_only
from rig.model import prompt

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
    other = weightless.prefiller(node_p, "other")  # UCX may have crashed the source.
    for seed in range(LATER_READS):
        short = prompt(seed, 20)
        assert_loaded(decoder.run(short, other.prefill(short)), short)
    assert decoder.overwritten(painted) <= LATER_READS  # Each of those has used one block.
