"""Tells `Weights` of each way in which vLLM's worker replaces them.

Files are hashed once vLLM has read them. A trainer's tensors pass through the model's
`load_weights`, and are hashed there. Any other write shows in the parameters' checksums, which are
taken after each call that could make one.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from kvlink_connector.identity.adapters import digest_handed
from kvlink_connector.identity.checksum import WrittenBuffers, checksums, plain_name
from kvlink_connector.identity.fingerprint import digest_tensor
from kvlink_connector.identity.weights import Weights
from kvlink_connector.logs import log
from kvlink_connector.seam import checkpoint, hooks, profile
from kvlink_connector.seam import model as model_seam
from kvlink_connector.seam.contract import UnsupportedVllm
from kvlink_connector.seam.hooks import Method

# The backends of weight transfer that send whole tensors. The others send shards or patches.
WHOLE_TENSORS = ("inproc", "ipc", "nccl")
# Each is wrapped in the method of `Watch` that has its name.
WORKER_METHODS = (
    *("reload_weights", "reset_weights"),
    *("start_weight_update", "update_weights", "finish_weight_update"),
    *("sleep", "discard", "wake_up", "add_lora", "remove_lora"),
)
# Calls of vLLM's own that write no weights, or that their wrappers account for.
_ACCOUNTED_FOR = {
    *WORKER_METHODS,
    *("compute_weight_checksums", "flush_aux_output", "has_incomplete_weight_update"),
    *("notify_kv_cache_ready", "update_max_model_len"),
}
_RELOAD_PARAMETERS = ("weights_iterator", "weights_path", "is_checkpoint_format")

Tensors = Iterable[tuple[str, Any]]


def could_write(method: object) -> bool:
    """Whether a `collective_rpc` of this name or function needs a checksum."""
    return not (isinstance(method, str) and method in _ACCOUNTED_FOR)


class Watch:
    def __init__(self, worker: Any, vllm_config: Any, given_id: str | int | None) -> None:
        self._worker, self._config, self._model = worker, vllm_config, worker.get_model()
        self.weights = Weights(profile.shard_of(vllm_config))
        self.adapters: dict[int, str] = {}  # Those handed over as tensors, by vLLM's number.
        self.steps_write = profile.steps_move_weights(vllm_config)
        self._buffers = WrittenBuffers(self._model)
        self._suspect = False  # A call may have written since the last checksums.
        self._asleep = False  # The parameters' memory is unmapped: to touch it is fatal.
        self._in_update = False  # Of the model itself. Its draft's weights change no text.
        self._in_reload = self._from_files = self._loaded = False
        self._reloads = 0
        self._start, began = checkpoint.start_of(vllm_config), time.monotonic()
        if vllm_config.load_config.load_format != "dummy":
            self._hash_files(self._start)
        self._check(expected=True)
        self.weights.on_started("" if given_id is None else str(given_id).strip())
        log.info("KVLink: identifying the weights took %.2f s", time.monotonic() - began)
        hooks.watch_worker(worker, self, WORKER_METHODS)

    def before_call(self) -> None:
        if self.steps_write:
            self._check(expected=not self._suspect)
        self._look(self._buffers.begin_call)

    def suspect(self) -> None:
        self._suspect = True

    def settle(self) -> None:
        """Takes the checksums, if a call may have written since the last ones."""
        if self._buffers.in_call:
            self._look(self._buffers.end_call)
        if self._suspect and self._in_update and not self._loaded:
            self.weights.on_unseen()  # The update's own writes will hide what this call did.
        if self._suspect:
            self._check()
            self._suspect = False
        self._loaded = False

    # The wrappers.

    def foreign_call(self, method: Method, *arguments: Any, **options: Any) -> Any:
        """Of a worker extension or of `apply_model`, which need not come by the engine core."""
        self._suspect = True
        if self._buffers.in_call:
            return method(*arguments, **options)
        self._look(self._buffers.begin_call)
        try:
            return method(*arguments, **options)
        finally:  # Before the next step, which may write to them too.
            self._look(self._buffers.end_call)

    def load_weights(self, method: Method, weights: Tensors, *more: Any, **options: Any) -> Any:
        if self._from_files:
            return method(weights, *more, **options)
        if not self._loaded:
            self._check_before_own_write()
        self._loaded = True
        hashed = self._hashing(weights)
        with self._losing_on_error():
            names = method(list(hashed) if isinstance(weights, list) else hashed, *more, **options)
        if not isinstance(names, set):
            self._check(expected=True)
        else:  # Only those that it names, since a trainer may send one at a time.
            named = set(map(plain_name, names))
            self._look(lambda: self.weights.expect(checksums(self._model, named)))
        return names

    def reload_weights(self, method: Method, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(_RELOAD_PARAMETERS, arguments, strict=False)) | options
        self._check_before_own_write()
        self._reloads += 1
        path = given.get("weights_path") or self._config.model_config.model
        load = checkpoint.before_reload(f"{self._start.run}/{self._reloads}", path)
        from_files = given.get("weights_iterator") is None
        self._in_reload, self._from_files = True, from_files
        try:
            with self._losing_on_error():
                result = method(*arguments, **options)
        finally:
            self._in_reload = self._from_files = False
        if not given.get("is_checkpoint_format", True):
            self.weights.on_unseen()
        elif from_files:
            self._hash_files(load)
        self._check(expected=True)
        return result

    def reset_weights(self, method: Method) -> Any:
        self.weights.on_error("they were reset")
        return method()

    def start_weight_update(self, method: Method, *arguments: Any, **options: Any) -> Any:
        self._check_before_own_write()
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
            if getattr(self._config.weight_transfer_config, "backend", None) not in WHOLE_TENSORS:
                self.weights.on_unseen()
        # An update of the draft also writes to the parameters that it shares with the model.
        self._check(expected=in_update)
        return result

    def sleep(self, method: Method, *arguments: Any, **options: Any) -> Any:
        self._check_before_own_write()
        self._asleep = True
        return method(*arguments, **options)

    def discard(self, method: Method, tags: tuple[str, ...]) -> Any:
        self._asleep |= "weights" in tags
        return method(tags)

    def wake_up(self, method: Method, tags: list[str] | None = None) -> Any:
        result = method(tags)
        if self._asleep and (tags is None or "weights" in tags):
            self._asleep = False
            self._check()  # A deep sleep discards them.
        return result

    def add_lora(self, method: Method, lora_request: Any) -> Any:
        number, handed = lora_request.lora_int_id, model_seam.handed_adapter(lora_request)
        if not (handed or number in self.adapters):
            return method(lora_request)
        kept = number in self._worker.list_loras() and not lora_request.load_inplace
        result = method(lora_request)
        if not kept:
            self.adapters.pop(number, None)
            if handed:
                settings = model_seam.adapter_settings(self._config)
                is_3d = lora_request.is_3d_lora_weight
                self.adapters[number] = digest_handed(*handed, settings, is_3d)
        return result

    def remove_lora(self, method: Method, lora_id: int) -> Any:
        self.adapters.pop(lora_id, None)
        return method(lora_id)

    def _check_before_own_write(self) -> None:
        self._check(expected=self.steps_write and not self._suspect)

    def _check(self, expected: bool = False) -> None:
        def compare() -> None:
            sums = checksums(self._model) | self._buffers.checksums(expected)
            self.weights.on_checksums(sums, expected)

        self._look(compare)

    def _look(self, at_tensors: Callable[[], None]) -> None:
        """While vLLM replaces them, it takes the parameters apart layer by layer."""
        if self._asleep or self._in_update or self._in_reload:
            return
        try:
            at_tensors()
        except Exception as error:  # Of any kind of tensor, or for want of memory.
            self.weights.on_blind(f"taking their checksum failed: {error!r}")

    def _hash_files(self, load: checkpoint.Load) -> None:
        config = self._config
        try:
            digests = checkpoint.digests_of(
                config.model_config, config.load_config, load, self._model
            )
        except UnsupportedVllm:
            raise
        except Exception as error:  # Of any loader or file format.
            log.exception("KVLink: reading the checkpoint failed")
            self.weights.on_error(f"reading the checkpoint failed: {error!r}")
            return
        if digests:
            self.weights.on_checkpoint(digests)
        else:
            self.weights.on_unseen()

    def _hashing(self, tensors: Tensors) -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors:
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # Not a shard or a trace.
            if plain and tensor.layout == torch.strided and not tensor.is_meta:
                self.weights.on_tensor(name, digest_tensor(tensor))
            else:
                self.weights.on_unseen([name])
            yield name, tensor

    @contextlib.contextmanager
    def _losing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.weights.on_error(f"replacing them failed: {error!r}")
            raise
