"""Finding a model's placeholders. tests/serve/test_images.py has it on a real processor."""

import contextlib
import sys
from types import SimpleNamespace as Fake

import pytest

from kvlink_connector.seam.placeholders import placeholders

ROW_END = 2


@pytest.fixture
def find(monkeypatch):
    def find(expanded, **config):
        """`expanded` has the tokens that the processor makes of each kind of media."""

        def dummy_inputs(counts):
            ((kind, _),) = counts.items()
            tokens = expanded[kind]
            place = Fake(offset=2, length=len(tokens), is_embed=[t != ROW_END for t in tokens])
            return {"prompt_token_ids": [1, 1, *tokens, 0, 0], "mm_placeholders": {kind: [place]}}

        registry = Fake(
            get_processing_info=lambda _: Fake(supported_mm_limits=expanded),
            create_processor=lambda _: Fake(get_dummy_mm_inputs=dummy_inputs),
        )
        threads = Fake(set_default_torch_num_threads=contextlib.nullcontext)
        monkeypatch.setitem(sys.modules, "vllm.multimodal", Fake(MULTIMODAL_REGISTRY=registry))
        monkeypatch.setitem(sys.modules, "vllm.utils.torch_utils", threads)
        model = Fake(is_multimodal_model=True, is_encoder_decoder=False, hf_config=Fake(**config))
        model.get_vocab_size = lambda: 100
        return placeholders(model)

    return find


def test_the_processor_is_asked_for_each_kind_that_the_config_does_not_name(find):
    expanded = {"image": None, "audio": [5, 8, 8, ROW_END, ROW_END, 8, 6], "video": [9, 9]}
    assert find(expanded, image_token_index=7, video_token_id=100) == [7, 8, 9]


@pytest.mark.parametrize("tokens", [None, [5, 6, 7]], ids=["it raises", "no run"])
def test_a_placeholder_that_cannot_be_found_stops_the_start_until_it_is_named(find, tokens):
    with pytest.raises(ValueError, match=r"audio input.*--hf-overrides '\{\"audio_token_id\""):
        find({"audio": tokens})
    assert find({"audio": tokens}, audio_token_id=5) == [5]
