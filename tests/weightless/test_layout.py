"""Engines keep a block's layers together where they can, and still pair as on stock."""

import itertools

import pytest

from rig import calls, layouts
from rig.architectures import LATENT_ATTENTION, MAMBA_HYBRID, host_for
from rig.connector_config import transfer_config
from rig.engines import Engine, load
from rig.marks import newest_only
from rig.model import LAYERS
from rig.processes import free_port

pytestmark = newest_only
USUAL, PACKED = "LBHNC", "BLHNC"
FIVE_LAYERS = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 5}
BLOCKS = 10  # Of a prompt.


def layout(engine):
    return engine.host.call(layouts.layout_of, engine.name)


def pieces(prefiller, decoder, seed):
    decoder.host.call(layouts.scatter, decoder.name)
    decoder.host.call(layouts.pieces_read)
    load(prefiller, decoder, seed)
    return decoder.host.call(layouts.pieces_read)


def prepared(fleet, function, *arguments, **options):
    (host := fleet.host()).call(function, *arguments, **options)
    return host


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


def test_a_read_has_a_piece_for_each_block_where_stock_has_each_layer(weightless, node):
    decoder = weightless.decoder(node)
    for stages in 1, 2:
        prefiller = weightless.prefiller(node, f"P{stages}", pp=stages)
        assert (layout(prefiller), layout(decoder)) == (PACKED, PACKED)
        assert pieces(prefiller, decoder, -stages) == stages * BLOCKS
    stock = weightless.stock("P", "kv_producer"), weightless.stock("D", "kv_consumer")
    assert pieces(*stock, 3) == LAYERS * BLOCKS


def test_engines_of_both_layouts_and_any_parallelism_read_each_other(weightless, node):
    hosts = {USUAL: prepared(weightless, calls.set_environment, VLLM_KV_CACHE_LAYOUT="HND")}
    hosts[PACKED] = weightless.host()

    def start(role, shapes):
        for (name, host), (tp, pp) in itertools.product(hosts.items(), shapes):
            engine_id = f"{role} {name} {tp} {pp}"
            engine = getattr(weightless, role)(node, engine_id, host=host, tp=tp, pp=pp)
            assert layout(engine) == name
            yield engine

    shapes = [(1, 1), (2, 1)]
    prefillers = start("prefiller", [*shapes, (2, 2)])
    for seed, pair in enumerate(itertools.product(prefillers, start("decoder", shapes))):
        load(*pair, seed)


def test_latent_attention_is_packed_too(weightless, node):
    shared = host_for(weightless, LATENT_ATTENTION, "rig.context_parallel:Engine")
    prefiller = weightless.prefiller(node, tp=2, **shared)
    packed = weightless.decoder(node, **shared)
    usual = weightless.decoder(node, "usual", extra={"kvlink_stock_peers": True}, **shared)
    assert [*map(layout, (prefiller, packed, usual))] == [PACKED, PACKED, USUAL]
    assert pieces(prefiller, usual, 1) == LAYERS * pieces(prefiller, packed, 1)


def test_sliding_windows_in_groups_of_uneven_size_are_packed_too(weightless, node):
    shared = host_for(weightless, FIVE_LAYERS, "rig.sliding:Engine")
    usual = {"extra": {"kvlink_stock_peers": True}, "side_channel": free_port()}
    engines = [
        weightless.engine("packed", "kv_both", node, **shared),
        weightless.engine("packed too", "kv_both", node, **shared),
        weightless.engine("sharded", "kv_both", node, tp=2, **shared),
        weightless.engine("usual", "kv_both", node, **shared, **usual),
    ]
    assert [*map(layout, engines)] == [PACKED, PACKED, PACKED, USUAL]
    pairs = itertools.permutations(engines, 2)
    packed, _, to_usual, *_ = (pieces(*pair, seed) for seed, pair in enumerate(pairs))
    assert packed < to_usual


def test_host_buffers_keep_the_usual_layout_and_pair_with_the_packed_one(weightless, node):
    packed = weightless.engine("packed", "kv_both", node)
    host = prepared(weightless, layouts.pretend_a_device)
    staged = weightless.engine("staged", "kv_both", node, host=host)
    assert (layout(staged), staged.uses_host_buffers()) == (USUAL, True)
    load(packed, staged, 1)
    load(staged, packed, 2)


def test_a_multi_connector_keeps_the_layout_that_its_other_children_want(weightless, node):
    ours = transfer_config("P", "kv_producer", node.socket)
    other = {"kv_connector": "UsualLayoutConnector", "kv_role": "kv_both"}
    other["kv_connector_module_path"] = "rig.idle_connector"
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    multi |= {"engine_id": ours.pop("engine_id")}
    multi["kv_connector_extra_config"] = {"connectors": [ours, other]}
    host = prepared(weightless, calls.start_engine, "P", weightless.model_dir, multi)
    decoder = weightless.decoder(node)
    assert (layout(Engine(host, "P")), layout(decoder)) == (USUAL, PACKED)
    load(Engine(host, "P"), decoder, 1)


@pytest.mark.parametrize("chosen", [None, PACKED])
def test_stock_peers_pair_as_they_do_with_each_other(weightless, node, chosen):
    def host():
        variables = {"VLLM_KV_CACHE_LAYOUT": chosen} if chosen else {}
        return prepared(weightless, calls.set_environment, **variables)

    mixed = {"extra": {"kvlink_stock_peers": True}, "side_channel": free_port()}
    ours = weightless.engine("ours", "kv_both", node, host=host(), **mixed)
    stock = weightless.stock("stock", "kv_both", host=host())
    assert layout(ours) == layout(stock) == (chosen or USUAL)
    load(ours, stock, 1)
    load(stock, ours, 2)


@pytest.mark.parametrize(
    "backend",
    [
        (calls.use_kv_layouts, "LBNHC", USUAL),  # vLLM would take the first for a wish that fails.
        (calls.use_kv_layouts,),  # It declares none, and is not known to mind a block's stride.
        (layouts.split_blocks, 16),
        (calls.break_kvlink("layout", "get_current_attn_backends"),),
    ],
    ids=["not among its layouts", "unknown", "splits blocks", "raises"],
)
def test_a_backend_that_cannot_pack_gets_stocks_layout(weightless, node, backend):
    assert layout(weightless.decoder(node, host=prepared(weightless, *backend))) == USUAL


def test_a_mamba_hybrid_keeps_the_usual_layout(weightless, node):
    shared = host_for(weightless, MAMBA_HYBRID, "rig.recurrent:Engine")
    assert layout(weightless.decoder(node, **shared)) == USUAL
