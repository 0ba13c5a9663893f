"""The vLLM releases that KVLink is tested on. Run as a script, it prints them for the Makefile."""

import os
import re
import tomllib
from pathlib import Path

# One release to run the weightless tests on, in place of those. It may be an untested one.
CANDIDATE = os.environ.get("RIG_VLLM")


def tested():
    """Oldest first: one for each minor version in pyproject.toml's range."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needs = " ".join(project["optional-dependencies"]["vllm"])
    oldest, beyond = map(int, re.search(r"vllm>=0\.(\d+),<0\.(\d+)", needs).groups())
    return [f"0.{minor}.0" for minor in range(oldest, beyond)]


if __name__ == "__main__":
    print(*tested())
