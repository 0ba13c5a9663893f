"""KVLink as users get it: installed outside the checkout, with no editable path to fall back on."""

import shutil
import sys
import sysconfig

import pytest

from rig.clone import copy_working_tree, run
from rig.connector_config import transfer_config
from rig.model import prompt
from rig.waiting import wait_equal

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def repository(tmp_path):
    copy = copy_working_tree(tmp_path / "repository")
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=copy)
    return copy


def install(folder, requirement):
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin/pip", "install", requirement, cwd=folder)
    return folder / "bin"


def python(bin_dir, code):
    return run(bin_dir / "python", "-c", code, cwd=bin_dir).strip()


def test_a_wheel_and_a_git_url_run_the_main_job(repository, tmp_path, fleet, tiny_model):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=repository)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    from_wheel = install(tmp_path / "from-wheel", wheel)
    from_git = install(tmp_path / "from-git", f"git+{repository.as_uri()}")
    shutil.rmtree(repository)

    heavy = "import importlib.util as u; print([*filter(u.find_spec, ['torch', 'vllm', 'nixl'])])"
    assert python(from_wheel, heavy) == python(from_git, heavy) == "[]"
    node_p = fleet.sidecar("node-p", bin_dir=from_wheel)
    node_d = fleet.sidecar("node-d", bin_dir=from_git, join=node_p)
    wait_equal(lambda: [node["state"] for node in node_d.tool("nodes")], ["alive", "alive"])

    # Lends vLLM to both. Python reads no .pth files in a folder that it is given this way.
    for bin_dir in (from_wheel, from_git):
        site = python(bin_dir, "import sysconfig; print(sysconfig.get_path('purelib'))")
        with open(f"{site}/vllm.pth", "w") as path_file:
            path_file.write(sysconfig.get_path("purelib"))
        assert python(bin_dir, "import kvlink_connector as c; print(c.__file__)").startswith(site)

    def serve(name, role, node, bin_dir):
        transfer = transfer_config(name, role, node.socket)
        return fleet.serve(name, tiny_model, transfer, python=bin_dir / "python", plain=name == "P")

    prefiller = serve("P", "kv_producer", node_p, from_wheel)
    decoder = serve("D", "kv_consumer", node_d, from_git)
    prefiller.wait_healthy()
    decoder.wait_healthy()
    tokens = prompt("installed")
    own_answer = prefiller.tokens(tokens)
    assert decoder.tokens(tokens, prefiller.prefill(tokens)) == own_answer
    wait_equal(decoder.loaded_tokens, len(tokens))
    wait_equal(lambda: node_p.metric("kvlink_lease_releases_total", cause="read"), 1)

    prefiller.process.stop()
    wait_equal(lambda: [agent["state"] for agent in node_p.tool("agents")], ["retired"])
    wait_equal(node_d.links, [])
    # vLLM's API server sometimes logs its engine's exit as an error, also with no connector.
    lines = prefiller.process.log.splitlines()
    assert [line for line in lines if "Traceback" in line and "[async_llm.py" not in line] == []
