"""Tells `Weights` of each way in which vLLM's worker replaces them.

Tensors in checkpoint form all pass through the model's `load_weights`, whether they come from a
file, from a trainer or from a worker extension, and are sampled there. After any other way the
weights are unknown, until the operator names them by vLLM's weight version.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from kvlink_connector.identity.fingerprint import sample_tensor
from kvlink_connector.identity.weights import Weights
from kvlink_connector.logs import log
from kvlink_connector.seam import checkpoint, hooks
from kvlink_connector.seam.hooks import Method

# The backends of weight transfer that send whole tensors. The others send shards or patches.
WHOLE_TENSORS = ("ipc", "nccl")
WORKER_METHODS = (
    "reload_weights",
    "reset_weights",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
)
_RELOAD_PARAMETERS = ("weights_iterator", "weights_path", "is_checkpoint_format")

Tensors = Iterable[tuple[str, Any]]


def watch_weights(
    worker: Any, vllm_config: Any, given_id: str | int | None, on_asked: Callable[[], object]
) -> Weights:
    given_id = "" if given_id is None else str(given_id).strip()
    watch = _Watch(vllm_config, worker.get_model(), given_id)

    def ask(version: str | None, disagree: bool) -> object:
        if disagree:
            watch.weights.on_unseen()
        if version is not None:
            watch.weights.on_version(version)
        return on_asked()

    hooks.watch_worker(worker, watch, WORKER_METHODS, ask)
    return watch.weights


class _Watch:
    def __init__(self, vllm_config: Any, model: Any, given_id: str) -> None:
        self._config, self._model = vllm_config, model
        self._in_update = False  # Of the model itself. Its draft's weights change no text.
        name = checkpoint.name_of(vllm_config.model_config)
        if vllm_config.load_config.load_format == "dummy":
            name += " (dummy)"
        try:
            self.weights = Weights(name, self._sample(_start_time(vllm_config)), given_id)
        except checkpoint.ChangedWhileLoading as error:
            self.weights = Weights(name, {}, given_id)
            if not given_id:
                self._lose(f"{error}. Reload them, or restart the engine")

    def load_weights(self, method: Method, weights: Tensors, *more: Any, **options: Any) -> Any:
        sampled = self._sampling(weights)
        with self._losing_on_error():
            return method(list(sampled) if isinstance(weights, list) else sampled, *more, **options)

    def reload_weights(self, method: Method, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(_RELOAD_PARAMETERS, arguments, strict=False)) | options
        from_files = given.get("weights_iterator") is None
        if from_files:
            self.weights.begin_checkpoint()
        with self._losing_on_error():
            result = method(*arguments, **options)
        if from_files:  # A loader may skip what this rank does not need.
            self.weights.fill_in(self._sample())
        elif not given.get("is_checkpoint_format", True):
            self._lose("they came in kernel format")
        return result

    def reset_weights(self, method: Method) -> Any:
        self._lose("they were reset")
        return method()

    def start_weight_update(self, method: Method, *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        self._in_update = True
        self.weights.begin_update()
        return result

    def update_weights(self, method: Method, update_info: Any) -> Any:
        if self._in_update:  # A load plan writes what it can without `load_weights`.
            for part in update_info if isinstance(update_info, list) else [update_info]:
                self.weights.on_unseen(part.get("names") if isinstance(part, dict) else None)
        return method(update_info)

    def finish_weight_update(self, method: Method, *arguments: Any, **options: Any) -> Any:
        in_update, self._in_update = self._in_update, False
        result = method(*arguments, **options)
        if in_update:
            self.weights.finish_update()
            backend = getattr(self._config.weight_transfer_config, "backend", None)
            if backend not in WHOLE_TENSORS:
                self._lose(f"the backend {backend!r} does not send whole tensors")
        return result

    def _sample(self, since: float = 0) -> dict[str, bytes]:
        config = self._config
        return checkpoint.sample(config.model_config, config.load_config, self._model, since)

    def _sampling(self, tensors: Tensors) -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors:
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # Not a shard or a trace.
            if plain and tensor.layout == torch.strided and not tensor.is_meta:
                self.weights.on_tensor(name, sample_tensor(name, tensor))
            else:
                self.weights.on_unseen([name])
            yield name, tensor

    @contextlib.contextmanager
    def _losing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._lose("replacing them failed")
            raise

    def _lose(self, why: str) -> None:
        log.warning("KVLink: no KV will cross until the weights are known again: %s", why)
        self.weights.on_unseen()


def _start_time(vllm_config: Any) -> float:
    """vLLM's id for an instance is the time at which it was configured, in nanoseconds."""
    instance = vllm_config.instance_id
    return int(instance) / 1e9 if instance.isdigit() and len(instance) > 18 else 0
