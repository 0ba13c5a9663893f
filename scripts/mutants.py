"""Runs mutmut over the modules in tests/mutants.toml, and fails on an unexplained survivor.

Arguments limit the run to the modules whose paths contain one of them.
"""

import contextlib
import difflib
import json
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mutmut.mutation.data import MutantLineSpans, SourceFileMutationData
from mutmut.mutation.diff_apply import generated_function_names
from mutmut.stats import status_by_exit_code
from mutmut.utils.format_utils import orig_function_and_class_names_from_key

ROOT = Path(__file__).parents[1]
LIST = "tests/mutants.toml"
STAGE = ROOT / "mutants"
CAUGHT = ("killed", "segfault", "timeout")

# The wording of messages is not held to the tests, so strings stay as they are.
SETTINGS = """\
[mutmut]
source_paths = src
only_mutate = {modules}
also_copy = Makefile
    systemd
pytest_add_cli_args_test_selection = tests/cores
pytest_add_cli_args = -m=not slow
    --hypothesis-profile=mutants
    --assert=plain
    --tb=no
disable_mutation_types = string.lower
    string.upper
    string.wrap
process_isolation = forkserver
timeout_multiplier = 4
use_git_change_detection = false
"""


def stage(modules: list[str]) -> None:
    """mutmut wants all packages in one src/. Its cache misses some changes, so none is kept."""
    shutil.rmtree(STAGE, ignore_errors=True)
    for package in ROOT.glob("*/kvlink_*"):
        shutil.copytree(package, STAGE / "src" / package.name)
    for folder in ("tests", "systemd"):
        shutil.copytree(ROOT / folder, STAGE / folder)
    for file in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / file, STAGE)
    paths = "\n    ".join(f"src/{module}" for module in modules)
    (STAGE / "setup.cfg").write_text(SETTINGS.format(modules=paths))


def mutants_of(module: str) -> Iterator[tuple[str, bool]]:
    """Each mutant's name, which has no line number in it, and whether the tests caught it."""
    results = SourceFileMutationData(path=f"src/{module}")
    results.load()
    spans = MutantLineSpans.load(results.path)
    if spans is None or not results.exit_code_by_key:
        sys.exit(f"{module} has no mutants: check its path in {LIST}")
    seen: Counter[str] = Counter()
    for key, exit_code in results.exit_code_by_key.items():
        if exit_code is None:
            sys.exit("the run was interrupted")
        function, owner = orig_function_and_class_names_from_key(key)
        names = generated_function_names(key)
        sources = zip(spans.read_function_sources(names), names, strict=True)
        change = _change(*(source.replace(name, function) for source, name in sources))
        name = f"{owner}.{function}: {change}" if owner else f"{function}: {change}"
        seen[name] += 1
        ordinal = f" #{seen[name]}" if seen[name] > 1 else ""
        aborted = exit_code == -signal.SIGABRT  # Like a segfault, but mutmut has no word for it.
        yield name + ordinal, aborted or status_by_exit_code[exit_code] in CAUGHT


def _change(original: str, mutant: str) -> str:
    def code(source: str) -> list[str]:
        return [line.partition("  # ")[0].strip() for line in source.strip().splitlines()]

    diff = list(difflib.ndiff(code(original), code(mutant)))
    removed, added = (" ".join(line[2:] for line in diff if line[0] == sign) for sign in "-+")
    return added or f"without {removed}"


def report(module: str, explained: dict[str, str]) -> bool:
    """Prints what is wrong in the list's own format, and returns whether all is well."""
    mutants = dict(mutants_of(module))
    survivors = [name for name, caught in mutants.items() if not caught]
    unexplained = [name for name in survivors if not explained.get(name)]
    stale = [name for name in explained if name not in survivors]
    print(
        f'["{module}"]  # mutants: {len(mutants)}, survivors: {len(survivors)}, '
        f"unexplained: {len(unexplained)}"
    )
    for name in unexplained:
        print(f'{json.dumps(name)} = ""')
    for name in stale:
        print(f"# Stale, since it is {'caught' if name in mutants else 'gone'}: {name}")
    return not unexplained and not stale


def main(patterns: list[str]) -> None:
    listed = tomllib.loads((ROOT / LIST).read_text())
    for pattern in patterns:
        if not any(pattern in module for module in listed):
            sys.exit(f"no module in {LIST} has {pattern!r} in its path")
    modules = [m for m in listed if not patterns or any(pattern in m for pattern in patterns)]
    stage(modules)
    log, started = STAGE / "mutmut.log", time.monotonic()
    print(f"Running mutmut. Its progress is in {log}", flush=True)
    with contextlib.chdir(STAGE), log.open("w") as output:
        command = [sys.executable, "-m", "mutmut", "run"]
        if subprocess.run(command, stdout=output, stderr=output).returncode:
            sys.exit(f"mutmut failed. Does `make test-fast` pass? See the end of {log}")
        verdicts = [report(module, listed[module]) for module in modules]
    print(f"Took {time.monotonic() - started:.0f} s", flush=True)
    if not all(verdicts):
        sys.exit(f"Catch each survivor with a test, or explain it in {LIST}. Remove stale entries.")


if __name__ == "__main__":
    main(sys.argv[1:])
