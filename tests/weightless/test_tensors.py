"""Digests and checksums of torch's tensors. These need no engine."""

import pytest

from kvlink_connector.identity.files import digest_files
from kvlink_connector.identity.fingerprint import CHUNK, bytes_of, digest_tensor
from kvlink_connector.identity.weights import HIDDEN


def test_a_tensor_in_memory_has_the_digest_that_it_has_in_a_file(tmp_path):
    import torch
    from safetensors.torch import save_file

    values = torch.randn(90, 70, generator=torch.Generator().manual_seed(0))
    types = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32, torch.uint8, torch.bool
    tensors = {str(dtype): values.to(dtype) for dtype in types}
    tensors |= {"scalar": values[0, 0].clone(), "empty": torch.empty(0), "view": values.T}
    tensors |= {"chunks": torch.arange(CHUNK // 3), "one of a column": values[:1, 3]}
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, tmp_path / "a.safetensors")
    in_memory = {name: digest_tensor(tensor) for name, tensor in tensors.items()}
    assert in_memory == digest_files([tmp_path / "a.safetensors"])


def test_the_checksum_for_devices_shows_any_byte_a_swap_and_flipped_signs(monkeypatch):
    """On the host, with the operations that a GPU would run."""
    import torch

    from kvlink_connector.identity import checksum

    monkeypatch.setattr(checksum, "ROW", 4)
    monkeypatch.setattr(checksum, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(checksum, "_keys", checksum._keys.__wrapped__)
    data = torch.arange(1, 80, dtype=torch.uint8)[1:]  # Neither end is on a word's boundary.
    changed = [data ^ (torch.arange(78) == at).to(torch.uint8) * 128 for at in range(78)]
    changed += [torch.cat([data[4:8], data[:4], data[8:]])]
    changed += [torch.cat([data[16:32], data[:16], data[32:]])]
    values = torch.ones(4, 4, dtype=torch.bfloat16)
    changed += [bytes_of(values), bytes_of(values * values.new_tensor([1, 1, 1, -1]))]
    assert len({checksum.fold(each) for each in (data, *changed)}) == 1 + len(changed)
    assert checksum.fold(data) == checksum.fold(data.clone())


def test_checksums_see_through_data_and_mark_what_a_kernel_has_packed_away():
    import torch

    from kvlink_connector.identity.checksum import checksums

    model = torch.nn.ModuleDict({"a": torch.nn.ModuleDict({"base_layer": torch.nn.Linear(4, 3)})})
    layer, first = model["a"]["base_layer"], checksums(model)
    layer.weight.data[2, 1] += 1
    assert [name for name, sum in checksums(model).items() if sum != first[name]] == ["a.weight"]
    assert checksums(model, {"a.bias"}) == {"a.bias": first["a.bias"]}

    marks = set()
    for _ in range(2):
        layer.weight = torch.nn.Parameter(torch.empty(0))
        marks |= {checksums(model)[HIDDEN + "a.weight"] for _ in range(2)}
    assert len(marks) == 2

    layer.bias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        checksums(model)
