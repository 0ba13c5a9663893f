"""How adapters are told apart. tests/weightless has them behind vLLM's engine core."""

import json
import shutil
import threading
from dataclasses import replace

import pytest

from kvlink_connector.identity import adapters as module
from kvlink_connector.identity.adapters import CONFIG, Adapters, digest_handed
from kvlink_connector.identity.files import digest_files
from kvlink_connector.identity.request import Adapter
from rig.checkpoints import write_adapter


@pytest.fixture
def adapters(tmp_path):
    return Adapters({"target_modules": None}, lambda path: str(tmp_path / path))


@pytest.fixture
def tuned(tmp_path):
    write_adapter(tmp_path / "tuned", "A")
    return Adapter(1, "tuned", "tuned")


def identity(adapters, adapter):
    adapters.notice(adapter)
    return adapters.identity(adapter)


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(fields | json.loads((folder / CONFIG).read_text())))


def test_no_adapter_has_no_identity(adapters):
    assert identity(adapters, None) == ""


def test_a_copy_under_another_name_is_the_same_adapter(adapters, tuned, tmp_path):
    folder = shutil.copytree(tmp_path / "tuned", tmp_path / "copy")
    config = json.loads((folder / CONFIG).read_text())
    config["target_modules"].reverse()
    config = dict(reversed(config.items())) | {"base_model_name_or_path": "elsewhere"}
    (folder / CONFIG).write_text(json.dumps(config))
    assert identity(adapters, Adapter(2, "copy", "copy")) == identity(adapters, tuned)
    assert adapters.take_replaced() == set()


def test_all_that_decides_its_kv_tells_it_apart(adapters, tuned, tmp_path):
    write_adapter(tmp_path / "tensors", "B")
    write_adapter(tmp_path / "scale", "A", alpha=32)
    others = [replace(tuned, path=path) for path in ("tensors", "scale")]
    others.append(replace(tuned, number=2, is_3d=True))
    found = [identity(adapters, each) for each in (tuned, *others)]
    for modules in ["k_proj"], "all-linear":
        engine = Adapters({"target_modules": modules}, lambda path: str(tmp_path / path))
        found.append(identity(engine, tuned))
    assert len(set(found)) == len(found)
    assert all(each.startswith("hash:") for each in found)


def test_one_byte_anywhere_tells_it_apart(adapters, tuned, tmp_path):
    path, found = tmp_path / "tuned/adapter_model.safetensors", set()
    data = path.read_bytes()
    for at in -1, -1100, -3000, -7000:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[len(data) + at + 1 :])
        found.add(identity(adapters, replace(tuned, in_place=True)))
    assert len(found) == 4


def test_one_that_cannot_be_read_is_like_no_other(adapters, caplog):
    missing = Adapter(1, "missing", "nowhere", in_place=True)
    assert adapters.identity(missing) != adapters.identity(missing)  # It has not met it yet.
    with adapters.loading(missing):
        pass
    first = adapters.identity(missing)
    (message,) = caplog.messages
    assert "adapter 'missing', which it cannot read: FileNotFoundError" in message
    assert identity(Adapters({}, str), missing) != first == identity(adapters, missing)
    assert adapters.take_replaced() == set()


def test_one_whose_tensors_are_missing_is_like_no_other(adapters, tuned, tmp_path, caplog):
    first = identity(adapters, tuned)
    (tmp_path / "tuned/adapter_model.safetensors").unlink()
    assert first != identity(adapters, replace(tuned, in_place=True))
    assert "FileNotFoundError" in caplog.text


def test_two_adapters_replace_nothing_even_under_one_number(adapters, tuned, tmp_path):
    write_adapter(tmp_path / "other", "B")
    first = identity(adapters, tuned)
    adapters.notice(Adapter(1, "other", "other"))
    assert (adapters.identity(tuned), adapters.take_replaced()) == (first, set())


def test_files_that_change_while_vllm_loads_them_make_it_like_no_other(adapters, tuned, tmp_path):
    with adapters.loading(tuned):
        (tmp_path / "tuned" / CONFIG).chmod(0o660)
    assert (adapters.identity(tuned)[:5], adapters.take_replaced()) == ("hash:", set())
    with adapters.loading(again := replace(tuned, in_place=True)):
        write_adapter(tmp_path / "tuned", "B")
    assert (identity(adapters, tuned)[:8], adapters.take_replaced()) == ("unknown:", {"tuned"})
    with adapters.loading(again):
        pass
    assert (identity(adapters, tuned)[:5], adapters.take_replaced()) == ("hash:", {"tuned"})


def test_one_that_is_handed_over_is_known_if_all_ranks_have_it(adapters, tuned, caplog):
    handed = Adapter(2, "handed", "nowhere")
    adapters.on_handed([{1: "hash:a", 2: "hash:b"}] * 2)
    assert (identity(adapters, handed), caplog.messages) == ("hash:b", [])
    assert identity(adapters, tuned).startswith("unknown:")  # It has files as well.
    adapters.on_handed([{2: "hash:b"}])
    assert adapters.take_replaced() == {"tuned"}
    for other in {}, {2: "hash:c"}:
        adapters.on_handed([{2: "hash:b"}, other])
        assert identity(adapters, handed).startswith("unknown:")
        assert adapters.take_replaced() == {"handed"}


def test_tensors_have_the_identity_of_their_files(adapters, tuned, tmp_path, monkeypatch, caplog):
    digests = digest_files([tmp_path / "tuned/adapter_model.safetensors"])
    config = json.loads((tmp_path / "tuned" / CONFIG).read_text())
    config["target_modules"] = set(config["target_modules"])
    monkeypatch.setattr("kvlink_connector.identity.adapters.digest_tensor", bytes)
    settings = {"target_modules": None}
    assert digest_handed(digests, config, settings, False) == identity(adapters, tuned)
    assert digest_handed(digests, None, settings, False).startswith("unknown:")
    assert "whose tensors it cannot read: TypeError" in caplog.text


def test_files_that_change_under_a_loaded_adapter_make_it_like_no_other(
    adapters, tuned, tmp_path, caplog
):
    first = identity(adapters, tuned)
    edit_config(tmp_path / "tuned", base_model_name_or_path="changes no KV")
    assert (identity(adapters, tuned), caplog.messages) == (first, [])
    edit_config(tmp_path / "tuned", use_rslora=True)
    unknown = identity(adapters, tuned)
    assert (unknown[:8], len(unknown), identity(adapters, tuned)) == ("unknown:", 32, unknown)
    (message,) = caplog.messages
    assert "adapter 'tuned' until it is loaded again" in message


def test_a_loaded_adapter_outlasts_its_files(adapters, tuned, tmp_path):
    first = identity(adapters, tuned)
    shutil.rmtree(tmp_path / "tuned")
    assert identity(adapters, tuned) == first


@pytest.mark.parametrize("in_place", [True, False])
def test_loading_other_files_under_one_name_replaces_it(adapters, tuned, tmp_path, in_place):
    first, bystander = identity(adapters, tuned), replace(tuned, number=2, name="bystander")
    adapters.notice(bystander)
    adapters.notice(replace(tuned, in_place=True))
    assert adapters.take_replaced() == set()
    write_adapter(tmp_path / "tuned", "B")
    if not in_place:
        adapters.forget(tuned.number)
    second = identity(adapters, replace(tuned, in_place=in_place))
    assert (second[:5], second != first, adapters.identity(bystander)) == ("hash:", True, first)
    assert (adapters.take_replaced(), adapters.take_replaced()) == ({"tuned"}, set())


def test_requests_that_still_name_the_path_of_a_replaced_adapter_match_nothing(
    adapters, tuned, tmp_path
):
    adapters.notice(tuned)
    write_adapter(tmp_path / "next", "B")
    adapters.notice(replace(tuned, path="next", in_place=True))
    assert (adapters.identity(tuned)[:8], adapters.take_replaced()) == ("unknown:", {"tuned"})


def test_few_adapters_are_remembered_and_a_forgotten_one_counts_as_replaced(
    adapters, tuned, monkeypatch
):
    monkeypatch.setattr(module, "MAX_REMEMBERED", 2)
    for number in range(10):
        adapters.notice(replace(tuned, number=number, name=str(number)))
        adapters.forget(number)
    assert (len(adapters._history._latest), adapters._names, adapters._known) == (2, {}, {})
    adapters.take_replaced()
    for name in "9", "0":
        adapters.notice(replace(tuned, name=name, in_place=True))
    assert adapters.take_replaced() == {"0"}


def test_an_adapter_that_is_removed_while_a_request_brings_it_stays_forgotten(tuned, tmp_path):
    def find_folder(path):
        removal.start()
        removal.join(0.05)  # It ends in this time unless it waits for `notice`.
        return str(tmp_path / path)

    adapters = Adapters({}, find_folder)
    removal = threading.Thread(target=adapters.forget, args=[tuned.number])
    adapters.notice(tuned)
    removal.join()
    assert adapters.identity(tuned).startswith("unknown:")
