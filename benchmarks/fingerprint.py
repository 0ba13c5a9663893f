"""What knowing the weights adds to a worker's start, on sparse checkpoints of real sizes."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from rig import model
from rig.processes import vllm_environment

TRIALS = 5
ROUND_TRIP = 0.001
# The tensors' names, the bytes in all, and how many tensors and files.
CHECKPOINTS = [("layers", 140 * 10**9, 700, 30), ("experts", 690 * 10**9, 92_000, 163)]


def write_sparse(folder, kind, size, tensors, files):
    each = size // tensors // 2 * 2
    for number in range(files):
        header = {
            f"model.{kind}.{tensor}.weight": {
                "dtype": "BF16",
                "shape": [each // 2],
                "data_offsets": [place * each, (place + 1) * each],
            }
            for place, tensor in enumerate(range(number, tensors, files))
        }
        text = json.dumps(header).encode()
        with (folder / f"model-{number:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + len(header) * each)


def drop_from_cache(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_seconds(folder, work, trials=TRIALS):
    times = []
    for _ in range(trials):
        drop_from_cache(folder)
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def read_whole(path):
    buffer = bytearray(16 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def measure(folder, kind, size, tensors, files):
    from kvlink_connector.seam import checkpoint, kv_settings
    from rig.weightless import build_config

    write_sparse(model.write_config(folder), kind, size, tensors, files)
    config, reads, pread = build_config(folder), [], os.pread

    def identify():
        assert len(checkpoint.sample(config.model_config, config.load_config)) == tensors
        assert kv_settings.of_model(config.model_config)

    def distant_read(descriptor, length, offset):
        reads.append(length)
        time.sleep(ROUND_TRIP)
        return pread(descriptor, length, offset)

    ours = cold_seconds(folder, identify)
    with patch("os.pread", distant_read):
        distant = cold_seconds(folder, identify, trials=1)
    one_file = cold_seconds(folder, lambda: read_whole(min(folder.glob("*.safetensors"))), trials=1)
    drop_from_cache(folder)
    print(
        f"{size / 1e9:.0f} GB, {tensors:,} tensors, {files} files: {ours:.3f} s, "
        f"{len(reads):,} reads of {sum(reads) / 1e6:.1f} MB in all; "
        f"{ours / one_file:.3f} times the {one_file:.2f} s of reading one of the files whole; "
        f"{distant:.2f} s with a simulated {ROUND_TRIP * 1000:g} ms for each read"
    )


if __name__ == "__main__":
    os.environ.update(vllm_environment(VLLM_LOGGING_LEVEL="ERROR"))
    for shape in CHECKPOINTS:
        with tempfile.TemporaryDirectory(prefix="kvlink-") as name:
            measure(Path(name), *shape)
