"""Conversations with engines of `rig.scripted`, under bidirectional transfer."""

import json

from rig.model import prompt

STOP = 2
BOTH_WAYS = {"bidirectional_kv_xfer": True}


def first_turn(prefiller, decoder, seed, length, said, stop=True, **script):
    """Returns the tokens so far, and the decoder's result, whose params offer their KV."""
    question, answer = prompt(seed, length), prompt(f"answer {seed}", said)
    if stop:
        answer[-1] = STOP
    script |= {"answer": answer, "max_tokens": 2 * said + 50 if stop else said}
    turn = decoder.run(question, prefiller.prefill(question), **script)
    assert (turn["finish"], turn["wrong_bytes"]) == ("stop" if stop else "length", 0)
    return question + answer, json.loads(json.dumps(turn))
