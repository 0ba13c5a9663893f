"""Shows how two vLLM releases differ in what the connector's `seam/contract.py` lists.

Usage: vllm_diff.py OLD NEW, where each is a folder that a release is installed in.
"""

import difflib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

Sources = dict[str, str]  # By the function's name.


def sources() -> Sources:
    """Of the vLLM that this process imports."""
    from kvlink_connector.seam import contract

    found = {}
    for path in contract.TABLE:
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
        label = path.rpartition(":" if ":" in path else ".")[2]
        for name in (word["name"] for word in contract.words(path)):
            member = getattr(owner, name, None)
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if inspect.isroutine(function):  # Also that of a property, cached or not.
                found[f"{label}.{name}"] = inspect.getsource(function)
        if path in contract.SUBCLASSED:  # KVLink inherits each new method, and what it promises.
            methods = (name for name in dir(owner) if not name.startswith("__"))
            found[f"the methods of {label}"] = "".join(f"{name}\n" for name in methods)
    return found


def sources_in(folder: str) -> Sources:
    with tempfile.NamedTemporaryFile() as file:  # vLLM logs to standard output.
        env = os.environ | {"PYTHONPATH": folder, "VLLM_TARGET_DEVICE": "cpu"}
        env["VLLM_LOGGING_LEVEL"] = "ERROR"
        subprocess.run([sys.executable, __file__, "--dump", file.name], env=env, check=True)
        return dict(json.load(file))


def main(first: str, second: str) -> None:
    if first == "--dump":
        Path(second).write_text(json.dumps(sources()))
        return
    for folder in first, second:
        if not Path(folder, "vllm").is_dir():
            sys.exit(f"no vLLM is installed in {folder!r}")
    old, new = sources_in(first), sources_in(second)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    for name in changed:
        before, after = (side.get(name, "").splitlines(keepends=True) for side in (old, new))
        labels = f"{name} in {Path(first).name}", f"{name} in {Path(second).name}"
        sys.stdout.writelines(difflib.unified_diff(before, after, *labels))
    print(f"\n{len(changed)} of {len(old | new)} differ:", *changed, sep="\n  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
