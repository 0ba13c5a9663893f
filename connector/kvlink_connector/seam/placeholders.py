"""The tokens that stand for a model's media in an expanded prompt."""

from itertools import pairwise
from typing import Any


def placeholders(model: Any) -> list[int]:
    """Raises ValueError if they cannot be found for some kind of media that the model takes."""
    if not model.is_multimodal_model or model.is_encoder_decoder:
        return []
    from vllm.multimodal import MULTIMODAL_REGISTRY as registry

    try:
        info = registry.get_processing_info(model)
    except ValueError:  # The model has no processor, and vLLM then serves it as text only.
        return []
    found: set[int] = set()
    for kind in info.supported_mm_limits:
        try:
            found |= _named(model, kind) or _tried(registry.create_processor(model), kind)
        except Exception as error:  # A model's own code runs here.
            raise ValueError(
                f"KVLink cannot find the token that stands for this model's {kind} input "
                f"({error!r}), so a decoder might compute such tokens as text: name it on every "
                f"engine with --hf-overrides '{{\"{kind}_token_id\": NUMBER}}'"
            ) from error
    return sorted(found)


def _named(model: Any, kind: str) -> set[int]:
    """One outside the vocabulary is the default of the config's class, made for another model."""
    vocabulary = model.get_vocab_size()
    given = (getattr(model.hf_config, f"{kind}_token_{name}", None) for name in ("id", "index"))
    return {token for token in given if isinstance(token, int) and 0 <= token < vocabulary}


def _tried(processor: Any, kind: str) -> set[int]:
    """Has the processor expand one dummy item, as vLLM does to size its encoder."""
    from vllm.utils.torch_utils import set_default_torch_num_threads

    with set_default_torch_num_threads():  # Or torch can hang in a process that was forked.
        inputs = processor.get_dummy_mm_inputs({kind: 1})
    found: set[int] = set()
    for place in (place for places in inputs["mm_placeholders"].values() for place in places):
        tokens = inputs["prompt_token_ids"][place.offset : place.offset + place.length]
        if place.is_embed is not None:  # The rest are text, such as the ends of rows.
            tokens = [t for t, is_media in zip(tokens, place.is_embed, strict=True) if is_media]
        found |= {token for token, following in pairwise(tokens) if token == following}
    if not found:
        raise LookupError("its processor repeats no token")
    return found
