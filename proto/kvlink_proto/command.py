"""Reads the few flags that KVLink needs from a `vllm serve` command, by vLLM's own rules."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

TRANSFER = "kv-transfer-config"
LOCAL_RANKS, MULTI_PORT = "data-parallel-size-local", "data-parallel-multi-port-external-lb"
PP, PCP = "pipeline-parallel-size", "prefill-context-parallel-size"
DP, DP_ADDRESS, DP_PORT = "data-parallel-size", "data-parallel-address", "data-parallel-rpc-port"
OFFLOAD_SIZE, OFFLOAD_BACKEND = "kv-offloading-size", "kv-offloading-backend"
_VALUED = (
    *(TRANSFER, LOCAL_RANKS, PP, PCP, DP, DP_ADDRESS, DP_PORT, OFFLOAD_SIZE, OFFLOAD_BACKEND),
    *("host", "port", "uds", "ssl-certfile", "master-addr", "master-port"),
    *("api-key", "chat-template", "tool-call-parser"),
)
_SWITCHES = MULTI_PORT, "grpc", "headless", "enable-auto-tool-choice"
_API_SERVER = "vllm.entrypoints.openai.api_server"
# Names that are not read as the beginning of one of those.
_SHORT = {"dp": DP, "dpa": DP_ADDRESS, "dpp": DP_PORT, "dpl": LOCAL_RANKS, "dpm": MULTI_PORT}
_WHOLE = {"config": "config", DP: DP, "pp": PP, "pcp": PCP, **_SHORT}
_FLAG = re.compile(r"(?:--|-(?=dp|pc?p))([\w-]{3,}|[dp]p)((?:\.[^=]*)?)(?:=(.*))?", re.S)
_PROGRAM = re.compile(r"vllm|python[\d.]*")
# In JSON, vLLM takes numbers such as 80g. The first branch steps over strings.
_SIZE = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?)([kmgtKMGT])\b')


class BadCommand(Exception):
    """Why the command cannot be run with KVLink, and what to change."""


@dataclass
class Command:
    words: list[str]  # All of it but the transfer config.
    program: str = ""  # The `vllm` or `python` that starts the server. Empty if there is none.
    flags: dict[str, str] = field(default_factory=dict)
    transfer: dict[str, Any] = field(default_factory=dict)

    def line(self) -> list[str]:
        """The flag replaces a transfer config in the --config file."""
        return [*self.words, f"--{TRANSFER}", json.dumps(self.transfer, default=str)]


def read(words: Sequence[str]) -> Command:
    """A later value replaces an earlier one, and dotted flags then set keys in what remains."""
    start, program = _find_server(words)
    command, dotted = Command(list(words[:start]), program), []
    given: list[tuple[str, Any]] = []
    rest = list(words[start:])
    while rest:
        used = [rest.pop(0)]
        if match := _FLAG.fullmatch(used[0]):
            name, keys, value = _full_name(match[1]), match[2], match[3]
            if name in (*_VALUED, "config") and value is None:
                if not rest or (rest[0].startswith("--") and " " not in rest[0]):
                    raise BadCommand(f"{used[0]} has no value")
                used.append(value := rest.pop(0))
            if name == "config":
                given[:0] = _from_file(value)
                used = ["--config", value]  # vLLM ignores the `=` form.
            elif name == TRANSFER and keys:
                dotted.append((keys[1:], value))
            elif name:
                given.append((name, value))
            if name == TRANSFER:
                continue
        command.words += used
    for name, value in given:
        if name == TRANSFER:
            command.transfer = _transfer(value)
        else:
            # Of a list in a file the first counts, as of several words after a flag.
            command.flags[name] = str(value[0] if value and isinstance(value, list) else value)
    for keys, value in dotted:
        _set(command.transfer, keys, value)
    return command


def _find_server(words: Sequence[str]) -> tuple[int, str]:
    """Where its flags begin, and its program. Another, such as numactl, may come before it."""
    for index, word in enumerate(words):
        serves = word == "serve" and index and "vllm" in Path(words[index - 1]).name
        if serves or word == _API_SERVER or word.endswith(f"{_API_SERVER.replace('.', '/')}.py"):
            names = (each for each in words[:index] if _PROGRAM.fullmatch(Path(each).name))
            return index + 1, next(names, words[max(0, index - 1)])
    return 0, ""


def _full_name(typed: str) -> str:
    """Empty for a flag of no interest. vLLM takes underscores, and the beginning of a name."""
    if (begun := typed.replace("_", "-")) in _WHOLE:
        return _WHOLE[begun]
    names = [name for name in (*_VALUED, *_SWITCHES) if name.startswith(begun)]
    return names[0] if len(names) == 1 else ""


def _from_file(path: str) -> list[tuple[str, Any]]:
    try:
        settings = msgspec.yaml.decode(Path(path).read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError) as error:
        raise BadCommand(f"cannot read --config {path}: {error}") from None
    if dotted := [key for key in settings if "." in key and _full_name(key.partition(".")[0])]:
        raise BadCommand(f"{path} has the dotted key {dotted[0]!r}: nest it under {TRANSFER}")
    named = ((_full_name(key), value) for key, value in settings.items())
    return [(name, value) for name, value in named if name and value not in (None, False)]


def _transfer(value: object) -> dict[str, Any]:
    try:
        config = _loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadCommand(f"--{TRANSFER} is not JSON ({error}): check its quotes") from None
    if not isinstance(config, dict):
        raise BadCommand(f"--{TRANSFER} must be a JSON object")
    return config


def _set(config: dict[str, Any], dotted: str, text: str) -> None:
    *parents, key = dotted.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(config := config.setdefault(parent, {}), dict):
            raise BadCommand(f"cannot set --{TRANSFER}.{dotted}, as {parent} is not an object")
    try:
        value = text.split(",") if dotted.endswith("+") else _loads(text)
    except ValueError:
        value = text
    if dotted.endswith("+") and isinstance(config.get(key), list):
        config[key] += value
    elif isinstance(value, dict) and isinstance(config.get(key), dict):
        config[key] |= value
    else:
        config[key] = value


def _loads(text: str) -> Any:
    def number(match: re.Match[str]) -> str:
        if not (unit := match[2]):
            return match[0]
        base = 1024 if unit.isupper() else 1000
        return str(int(float(match[1]) * base ** ("kmgt".index(unit.lower()) + 1)))

    return json.loads(_SIZE.sub(number, text))
