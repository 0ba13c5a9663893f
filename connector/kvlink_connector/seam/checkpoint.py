"""Finds and samples the files that vLLM has loaded a model from."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kvlink_connector.identity.fingerprint import Digests, sample_files
from kvlink_connector.logs import log
from kvlink_connector.seam import model as model_seam
from kvlink_connector.seam.contract import UnsupportedVllm


class ChangedWhileLoading(Exception):
    pass


def name_of(model_config: Any) -> str:
    """What stands in for a fingerprint. A branch's name would not do, since branches move."""
    revision = getattr(model_config.revision, "resolved", None) or (
        getattr(model_config.hf_config, "_commit_hash", None) or model_config.revision
    )
    name = model_config.model_weights or model_config.model
    return f"name:{name}@{revision}" if revision else f"name:{name}"


def sample(model_config: Any, load_config: Any, model: Any = None, since: float = 0) -> Digests:
    """Empty if there are no files to sample. vLLM began to read them at the time `since`."""
    primary = SimpleNamespace(
        model_or_path=model_config.model,
        revision=model_config.revision,
        subfolder=None,
        prefix="",
        allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
    )
    digests: Digests = {}
    try:
        for source in (primary, *getattr(model, "secondary_weights", ())):
            sampled = _sample_source(source, load_config, since)
            digests |= {source.prefix + name: digest for name, digest in sampled.items()}
    except (ChangedWhileLoading, UnsupportedVllm):
        raise
    except Exception as error:  # Of any loader or file format. It must not keep an engine down.
        log.warning(
            "KVLink: knowing %r by name, as it has no files to sample: %r",
            model_config.model,
            error,
        )
        return {}
    return digests


def _sample_source(source: Any, load_config: Any, since: float) -> Digests:
    folder, is_local = source.model_or_path, os.path.isdir(source.model_or_path)
    if not is_local:
        folder = _snapshot(folder, source.revision, load_config.download_dir)
    files = model_seam.weight_files(
        load_config, folder, source.subfolder, source.allow_patterns_overrides
    )
    digests = sample_files(files or ())
    if is_local and since:  # A hub's snapshot never changes, and vLLM may just have fetched it.
        _check_unchanged(files or (), since)
    return digests


def _snapshot(repository: str, revision: str | None, cache: str | None) -> str:
    from huggingface_hub import snapshot_download

    commit = getattr(revision, "resolved", revision)
    return str(
        snapshot_download(
            repository, revision=commit, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
    )


def _check_unchanged(files: Iterable[Path], since: float) -> None:
    """Minutes can pass between vLLM's reading and ours, and rollouts write under the same path."""
    now = time.time()
    for file in files:
        links = [path for path in (file, *file.absolute().parents) if path.is_symlink()]
        times = [file.stat().st_mtime, *(link.lstat().st_mtime for link in links)]
        if any(since < written <= now for written in times):  # A later time is another clock's.
            raise ChangedWhileLoading(f"{str(file)!r} was replaced while vLLM was loading it")
