"""The settings of an engine's API that clients can feel, for `kvlink doctor` to compare."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm.tokenizers.registry import cached_tokenizer_from_config

from kvlink_proto import command
from kvlink_proto.loads import clip

_SAMPLE = " Grüße, 世界!\n\tdef f(x): return 3.14  "
_KEY_DIGITS = 3  # Enough to tell two keys apart, and too few to confirm a guess at one.


def traits_of(vllm_config: Any) -> dict[str, str]:
    """What cannot be found out is left out, and stops no engine."""
    traits = {
        "max-model-len": str(vllm_config.model_config.max_model_len),
        "reasoning-parser": clip(vllm_config.structured_outputs_config.reasoning_parser or "none"),
    }
    with suppress(Exception):
        # The API's arguments are not in vLLM's config, but its children inherit them.
        serve = command.read(sys.argv)
        flags = serve.flags
        if has_api := serve.program and "headless" not in flags:
            tools = "enable-auto-tool-choice" in flags and flags.get("tool-call-parser")
            traits["tool-call-parser"] = clip(tools or "none")
            key = flags.get("api-key") or os.environ.get("VLLM_API_KEY")
            traits["api-key"] = _name(key, digits=_KEY_DIGITS) if key else "none"
        if tokenizer := cached_tokenizer_from_config(vllm_config.model_config):
            vocabulary = sorted(tokenizer.get_vocab().items())
            traits["tokenizer"] = _name(vocabulary, tokenizer.encode(_SAMPLE))
            if has_api:
                template = flags.get("chat-template") or tokenizer.chat_template
                is_file = isinstance(template, str) and os.path.isfile(template)
                traits["chat-template"] = _name(Path(template).read_text() if is_file else template)
    return traits


def _name(*content: object, digits: int = 8) -> str:
    return f"hash:{hashlib.sha256(ascii(content).encode()).hexdigest()[:digits]}"
