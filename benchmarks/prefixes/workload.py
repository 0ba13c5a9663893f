"""Traffic in Mooncake's format, from a seed or a file, as prompts that two cores can compute."""

import itertools
import json
import lzma
import random
import re
from dataclasses import dataclass
from operator import itemgetter

import click
from tokenizers import Tokenizer

TRACE_BLOCK = 512  # The tokens that each of a trace's ids stands for.
SCALE = 32  # A prompt is this many times shorter than the trace says.
LONGEST = 8000
KEYS = "timestamp", "input_length", "hash_ids"


@dataclass(frozen=True)
class Request:
    prompt: str
    follows: int | None  # The request that first had its longest known prefix.


class Words:
    """Text with a token for each word, since SMG takes no token ids."""

    def __init__(self, model_dir):
        tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
        words = [f" {t[1:]}" for t in sorted(tokenizer.get_vocab()) if re.fullmatch("Ġ[a-z]+", t)]
        self._words = [word for word in words if len(tokenizer.encode(word).ids) == 1]

    def text(self, seed, tokens):
        return "".join(random.Random(seed).choices(self._words, k=tokens))


def agents(count, turns, seed=0):
    """Each starts from one of three system prompts and its own files, and adds a little a turn.

    The lengths and pauses have about the medians and the spread of WEKA's traces of coding agents.
    """
    chance, ids, lines = random.Random(seed), itertools.count(), []
    systems = [list(itertools.islice(ids, 12_000 // TRACE_BLOCK)) for _ in range(3)]
    for _ in range(count):
        blocks, now = list(chance.choice(systems)), chance.uniform(0, 120)
        length = len(blocks) * TRACE_BLOCK + min(chance.lognormvariate(10.6, 0.7), 120_000)
        for _ in range(turns):
            blocks += itertools.islice(ids, int(length) // TRACE_BLOCK - len(blocks))
            lines.append(
                {"timestamp": now * 1000, "input_length": int(length), "hash_ids": blocks[:]}
            )
            length += chance.lognormvariate(6.7, 1.1)
            now += chance.lognormvariate(3, 0.9)
    return sorted(lines, key=itemgetter("timestamp"))


def read(path, count):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        try:
            lines = [{key: line[key] for key in KEYS} for line in map(json.loads, file)]
        except (KeyError, TypeError, ValueError) as error:
            wanted = f"each line must be a JSON object with {', '.join(KEYS)}"
            raise click.ClickException(f"{path}: {wanted}: {error!r}") from None
    return sorted(lines, key=itemgetter("timestamp"))[:count]


def length_of(line):
    return min(max(1, line["input_length"] // SCALE), LONGEST)


def scaled(lines, words, salt):
    """Prompts with another salt share nothing with these, so no cache has to be cleared."""
    size, first, requests = TRACE_BLOCK // SCALE, {}, []
    for number, line in enumerate(lines):
        length, ids = length_of(line), line["hash_ids"]
        # What its ids do not cover is its own.
        seeds = itertools.chain(ids, (f"{number}/{part}" for part in itertools.count()))
        parts = zip(range(length, 0, -size), seeds, strict=False)
        prompt = "".join(words.text(f"{salt} {seed}", min(left, size)) for left, seed in parts)
        follows = next((first[id_] for id_ in reversed(ids) if id_ in first), None)
        requests.append(Request(prompt, follows))
        first |= {id_: number for id_ in ids if id_ not in first}
    return requests
