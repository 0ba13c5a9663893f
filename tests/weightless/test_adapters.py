"""LoRA adapters are known by their files."""

import shutil

from rig import calls
from rig.checkpoints import write_adapter
from rig.engines import assert_computed, assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal


def test_one_name_for_two_adapters_is_refused_and_two_names_for_one_load(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    ours = write_adapter(weightless.folder / "ours", "A")
    others = [
        write_adapter(weightless.folder / "other tensors", "B"),
        write_adapter(weightless.folder / "other scale", "A", alpha=32),
    ]
    for other in others:
        params = prefiller.prefill(prompt(1), lora=("tuned", ours))
        assert_computed(decoder.run(prompt(1), params, lora=("tuned", other)), prompt(1))
    wait_equal(lambda: node_d.metric("kvlink_reads_total", result="refused"), len(others))

    copy = shutil.copytree(ours, weightless.folder / "copy")
    for name in ("tuned", "another name"):
        params = prefiller.prefill(prompt(2), lora=("tuned", ours))
        assert_loaded(decoder.run(prompt(2), params, lora=(name, copy)), prompt(2))
    wait_equal(prefiller.used_blocks, 0)


@newest_only
def test_an_adapter_that_is_replaced_under_its_name_and_path(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, enable_prefix_caching=False)
    lora = "tuned", write_adapter(weightless.folder / "adapter", "A")

    def send():  # One prompt, which the prefiller has cached under this name and path.
        return decoder.run(prompt(1), prefiller.prefill(prompt(1), lora=lora), lora=lora)

    for engine in (prefiller, decoder):
        engine.add_adapter(*lora)
        engine.host.call(calls.watch_files_in_steps)
    assert_loaded(send(), prompt(1))
    write_adapter(lora[1], "B")
    assert_computed(send(), prompt(1))  # vLLM may have either by now.
    prefiller.add_adapter(*lora, in_place=True)
    assert_computed(send(), prompt(1))
    decoder.add_adapter(*lora, in_place=True)
    assert_loaded(send(), prompt(1))

    for engine in (prefiller, decoder):
        opened = engine.host.call(calls.opened_files, str(weightless.folder))
        assert (opened["in a step"], bool(opened["between steps"])) == ([], True)
    shutil.rmtree(lora[1])
    assert_loaded(send(), prompt(1))


@newest_only
def test_an_adapter_without_files_pairs_by_its_tensors_and_never_by_its_name(weightless, nodes):
    prefiller = weightless.prefiller(nodes[0])
    decoder = weightless.decoder(nodes[1], tp=2, enable_prefix_caching=False)
    one, other = (write_adapter(weightless.folder / seed, seed) for seed in "AB")

    def send(lora="tuned"):  # One prompt, which the prefiller has cached under this name.
        return decoder.run(prompt(1), prefiller.prefill(prompt(1), lora="tuned"), lora=lora)

    assert_computed(send(), prompt(1))
    prefiller.hand_over_adapter("tuned", one)
    assert_loaded(send(("from files", one)), prompt(1))
    decoder.hand_over_adapter("tuned", other)
    assert_computed(send(), prompt(1))
    prefiller.hand_over_adapter("tuned", other)
    assert_loaded(send(), prompt(1))
