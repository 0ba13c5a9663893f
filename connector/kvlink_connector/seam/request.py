"""vLLM's request as frozen data, and an admission applied to it."""

from array import array
from typing import Any

import torch

from kvlink_connector.identity.place import Place
from kvlink_connector.identity.request import Adapter, Form, Media, Request
from kvlink_connector.load.scheduler import Admission
from kvlink_connector.wire.params import KEY, POSITION_DELTA

# vLLM leaves these notes for itself in a request's params, and a client must not.
_MARKS = "_p_side_truncated", "_remote_blocks_processed"


def read_request(request: Any, takes_embeddings: bool = True) -> Request:
    params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
    # From 0.34 vLLM keeps the tokens in an array, whose own slice would make an object of each.
    tokens = getattr(request, "prefill_token_ids", request.all_token_ids)
    rows = request.prompt_embeds
    return Request(
        id=request.request_id,
        token_ids=array.__getitem__(tokens, slice(None))
        if isinstance(tokens, array)
        else tokens[:],
        prompt_length=len(request.prompt_token_ids or ()),
        params={key: value for key, value in params.items() if key not in _MARKS},
        adapter=read_adapter(request.lora_request),
        cache_salt=request.cache_salt,
        media=tuple(read_media(item, takes_embeddings) for item in request.mm_features),
        embeddings=None if rows is None else rows.cpu().contiguous().view(torch.uint8).numpy(),
        is_token_id=request.prompt_is_token_ids or (),
        position_delta=getattr(request, "mrope_position_delta", None) or 0,
        turned_down=request.abort_immediately,
        place=getattr(request, "kvlink_place", Place()),
        alias_of=getattr(request, "kvlink_alias_of", ""),
    )


def read_media(item: Any, takes_embeddings: bool) -> Media:
    fields, form = [*(item.data or ())], Form.RAW
    hidden = takes_embeddings and "monotonic_id" in fields  # It is in the workers' shared memory.
    if any(name.endswith("_embeds") for name in fields):
        form = Form.EMBEDDINGS
    elif hidden or not fields or getattr(item, "is_metadata_only", False):
        form = Form.UNSEEN
    return Media(item.identifier, int(item.mm_position.offset), int(item.mm_position.length), form)


def read_adapter(lora: Any) -> Adapter | None:
    if lora is None:
        return None
    return Adapter(
        lora.lora_int_id, lora.lora_name, lora.lora_path, lora.load_inplace, lora.is_3d_lora_weight
    )


def apply(admission: Admission, request: Any, marks: dict[str, Any]) -> None:
    """Dicts are replaced and never changed, since siblings may share them."""
    request.kv_transfer_params = (admission.params | marks) or None
    if admission.cache_salt:
        request.cache_salt = admission.cache_salt
        request.block_hashes.clear()
        request.update_block_hashes()
    # vLLM sends its workers the params as they came, and they take the delta from there. They have
    # no use for the ticket, which is large for a list.
    extra = (request.sampling_params and request.sampling_params.extra_args) or {}
    given = extra.get("kv_transfer_params")
    if isinstance(given, dict) and (KEY in given or POSITION_DELTA in given):
        rest = {key: value for key, value in given.items() if key not in (KEY, POSITION_DELTA)}
        if admission.keeps_position_delta and POSITION_DELTA in admission.params:
            rest[POSITION_DELTA] = admission.params[POSITION_DELTA]
        request.sampling_params.extra_args = extra | {"kv_transfer_params": rest}
