"""Finds and hashes the files that vLLM has loaded a model from."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
from vllm import envs

from kvlink_connector.identity.files import Cache, digest_files
from kvlink_connector.identity.fingerprint import Digests
from kvlink_connector.identity.replacement import replaced, survey
from kvlink_connector.seam import model as model_seam

_MACHINE = Path("/proc/sys/kernel/random/boot_id")


class ChangedWhileLoading(Exception):
    pass


@dataclass(frozen=True)
class Load:
    """How things stood before vLLM read a checkpoint."""

    run: str  # Equal among the engine's ranks.
    since: float
    survey: str | None = None


def note_start(vllm_config: Any, config_is_stale: Callable[[Any], bool]) -> None:
    """For the process that builds the config. Workers inherit the note with its environment."""
    name, model = _note_name(vllm_config), vllm_config.model_config
    if name in os.environ or not model or not (found := _survey(model.model)):
        return
    # vLLM read the model's config some seconds ago, and nothing tells when.
    folder, began = Path(model.model), psutil.Process().create_time()
    swapped = replaced(folder, folder.glob("config.json"), None, began) and config_is_stale(model)
    os.environ[name] = "another folder" if swapped else found


def start_of(vllm_config: Any) -> Load:
    # vLLM's id for an instance is the time at which it was configured, in nanoseconds.
    instance = vllm_config.instance_id
    timed = instance.isdigit() and len(instance) > 18
    since = int(instance) / 1e9 if timed else psutil.Process().create_time()
    return Load(instance, since, os.environ.get(_note_name(vllm_config)))


def before_reload(run: str, path: str) -> Load:
    return Load(run, time.time(), _survey(path))


def digests_of(model_config: Any, load_config: Any, load: Load, model: Any = None) -> Digests:
    """Empty if the loader reads no files that we can. Raises if it does, and we could not."""
    primary = SimpleNamespace(
        model_or_path=model_config.model,
        revision=model_config.revision,
        subfolder=None,
        prefix="",
        allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
    )
    # With object storage, `model` is a local folder that holds only the config.
    if model_config.model_weights or not (loader := model_seam.file_loader(load_config)):
        return {}
    cache, digests = Cache(Path(envs.VLLM_CACHE_ROOT, "kvlink"), load.run), Digests()
    for source in (primary, *getattr(model, "secondary_weights", ())):
        folder, is_local = source.model_or_path, os.path.isdir(source.model_or_path)
        if not is_local:
            if envs.VLLM_USE_MODELSCOPE:  # Only another download would say where its files are.
                return {}
            folder = _snapshot(folder, source.revision, load_config.download_dir)
        files = model_seam.weight_files(
            loader, folder, source.subfolder, source.allow_patterns_overrides
        )
        digests |= {source.prefix + n: each for n, each in digest_files(files, cache).items()}
        before = load.survey if source.model_or_path == model_config.model else None
        # A hub's snapshot never changes, and vLLM may just have fetched it.
        if is_local and replaced(Path(folder), files, before, load.since):
            raise ChangedWhileLoading(f"{folder!r} was replaced while vLLM was loading it")
    return digests


def _survey(path: str) -> str | None:
    with contextlib.suppress(OSError):  # Such as for a model on a hub.
        return survey(Path(path))
    return None


def _note_name(vllm_config: Any) -> str:
    """Ray may copy the environment to other machines, whose files have other inodes."""
    machine = _MACHINE.read_text()[:8] if _MACHINE.exists() else ""
    return f"KVLINK_CHECKPOINT_{machine}_{vllm_config.instance_id}"


def _snapshot(repository: str, revision: str | None, cache: str | None) -> str:
    from huggingface_hub import snapshot_download

    commit = getattr(revision, "resolved", revision)
    return str(
        snapshot_download(
            repository, revision=commit, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
    )
