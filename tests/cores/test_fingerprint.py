"""Hashing a checkpoint's files, and noticing that they were replaced."""

import fcntl
import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvlink_connector.identity import files
from kvlink_connector.identity.files import Cache, digest_files
from kvlink_connector.identity.fingerprint import CHUNK, fingerprint
from kvlink_connector.identity.replacement import replaced, survey
from rig import checkpoints
from rig.checkpoints import arrays, write_checkpoint, write_shards


def of(folder, tensors=None, shards=1, cache=None):
    if tensors:
        write_shards(folder, tensors, shards, save_file)
    return fingerprint(digest_files(folder.glob("*.safetensors"), cache))


def test_the_fingerprint_is_the_one_that_other_releases_take(tmp_path):
    tensors = {"small": np.arange(6, dtype=np.int32), "large": np.arange(CHUNK // 3, dtype="f4")}
    assert (
        of(tmp_path, tensors)
        == of(tmp_path, tensors, shards=2)
        == "hash:38d5a3721fa53b0a9766e6bc6fe01512"
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"renamed": t["norm"]},
        lambda t: t | {"embed": t["embed"].reshape(64, 300)},
        lambda t: t | {"embed": t["embed"].view(np.int32)},
        lambda t: t | {"layers.0.k": t["layers.1.k"], "layers.1.k": t["layers.0.k"]},
    ],
)
def test_it_covers_names_shapes_and_types(tmp_path, change):
    assert of(tmp_path, change(arrays("A"))) != of(tmp_path, arrays("A"))


@pytest.fixture
def hashed(monkeypatch):
    """Makes chunks and parts tiny, and lists the size of each part that is read."""
    sizes, read = [], files._hash
    for name, value in {"CHUNK": 16, "PART_BYTES": 32, "READ_BYTES": 7, "CLOCK_TICK": 0}.items():
        monkeypatch.setattr(files, name, value)
    monkeypatch.setattr(files, "_hash", lambda part: sizes.append(part.size) or read(part))
    return sizes


def zeros(one_at=None):
    data = (np.arange(100) == one_at).astype(np.uint8)
    return {"first": data[:70], "mlp.experts.17.up": data[70:]}


def test_it_covers_every_byte(tmp_path, hashed):
    assert len({of(tmp_path, zeros(one_at)) for one_at in (None, *range(100))}) == 101


def test_a_name_in_two_files_counts_with_both_tensors(tmp_path):
    alone = of(tmp_path, zeros())
    save_file(zeros(), tmp_path / "again.safetensors")
    assert of(tmp_path) == alone
    save_file(zeros(1), tmp_path / "again.safetensors")
    assert of(tmp_path) != alone


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", "run")


def test_ranks_read_each_byte_once_and_a_later_start_reads_none(tmp_path, hashed, cache):
    right = of(tmp_path, {name: np.arange(500) for name in "abc"}, shards=2)
    size, hashed[:] = sum(hashed), []
    with ThreadPoolExecutor(4) as ranks:
        assert set(ranks.map(lambda _: of(tmp_path, cache=cache), range(4))) == {right}
    assert of(tmp_path, cache=Cache(cache.folder, "later")) == right
    assert sum(hashed) == size == 3 * 500 * 8


def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_read_again(tmp_path, cache):
    first, path = of(tmp_path, zeros(), cache=cache), tmp_path / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", before.st_size - 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first != of(tmp_path, cache=cache) == of(tmp_path, zeros(99))


def test_files_with_times_in_whole_seconds_are_remembered_for_one_start(
    tmp_path, hashed, cache, monkeypatch
):
    stamp = files._stamp
    monkeypatch.setattr(files, "_stamp", lambda file: stamp(file)._replace(changed=0))
    write_shards(tmp_path, zeros(), 1, save_file)
    for run, read in ("first", 100), ("first", 100), ("second", 200):
        of(tmp_path, cache=Cache(cache.folder, run))
        assert sum(hashed) == read


def test_a_cache_that_is_spoilt_unwritable_or_held_costs_only_time(tmp_path, cache, monkeypatch):
    right = of(tmp_path, zeros(), cache=cache)
    (entry,) = cache.folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert of(tmp_path, cache=cache) == right
    assert of(tmp_path, cache=Cache(entry / "not a folder", "run")) == right
    monkeypatch.setattr(files, "PATIENCE", 0.05)
    with entry.open() as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        assert of(tmp_path, cache=cache) == right


def test_old_entries_are_removed(tmp_path, cache):
    of(tmp_path, zeros(), cache=cache)
    (entry,) = cache.folder.iterdir()
    os.utime(entry, (0, 0))
    of(tmp_path, zeros(1), cache=cache)
    assert (entry.exists(), len(list(cache.folder.iterdir()))) == (False, 1)


def test_a_file_that_changes_as_it_is_read_is_an_error(tmp_path, monkeypatch):
    read, once = files._hash, threading.Lock()

    def cut_and_read(part):
        if once.acquire(blocking=False):
            checkpoints.cut_short(tmp_path)
        return read(part)

    monkeypatch.setattr(files, "_hash", cut_and_read)
    with pytest.raises(OSError, match="changed while KVLink was reading it"):
        of(tmp_path, zeros())


def test_a_long_hash_shows_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm.kvlink"):
        of(tmp_path, zeros())
        assert caplog.messages == []
        monkeypatch.setattr(files, "PROGRESS_EVERY", 0)
        of(tmp_path)
    assert caplog.messages == ["KVLink: hashed 0.0 of 0.0 GB"]


def swap(path, other):
    path.rename(path.with_name("former"))
    other.rename(path)


def switch_link(root):
    (root / "new link").symlink_to("next")
    (root / "new link").rename(root / "link")


MISHAPS = {
    "overwritten": lambda root: write_checkpoint(root / "now/model", "B"),
    "file renamed": lambda root: (root / "next/model/model.safetensors").rename(
        root / "now/model/model.safetensors"
    ),
    "copied with its times": lambda root: shutil.copy2(
        root / "next/model/model.safetensors", root / "now/model"
    ),
    "folder renamed": lambda root: swap(root / "now/model", root / "next/model"),
    "parent renamed": lambda root: swap(root / "now", root / "next"),
    "link switched": switch_link,
}
HARMLESS = {
    "a log beside the weights": lambda root: (root / "now/model/log").touch(),
    "busy parents": lambda root: [(root / name).touch() for name in ("log", "now/log")],
}


@pytest.mark.parametrize("surveyed", [True, False])
@pytest.mark.parametrize("event", [*MISHAPS, *HARMLESS])
def test_what_replaces_a_checkpoint_during_the_start(tmp_path, event, surveyed):
    for name in "now", "next":
        write_checkpoint(tmp_path / name / "model", name)
        time.sleep(files.CLOCK_TICK)
    (tmp_path / "link").symlink_to("now")
    folder, since = tmp_path / "link/model", time.time()
    before = survey(folder) if surveyed else None
    time.sleep(files.CLOCK_TICK)
    (MISHAPS | HARMLESS)[event](tmp_path)
    assert replaced(folder, [folder / "model.safetensors"], before, since) == (event in MISHAPS)
