"""Replicas as an operator runs them: under `kvlink run`, behind a router with a feed."""

import itertools
import json
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from rig.connector_config import transfer_config
from rig.model import prompt
from rig.processes import BIN, TESTS, free_port, vllm_environment
from rig.routers import PlainVllmRouter
from rig.serve import Endpoint, Server
from rig.waiting import wait_equal, wait_for


def start_replica(fleet, node, name, model):
    """Returns `kvlink run`, and the engine that has the config which that made."""
    port, given = free_port(), transfer_config(name, None, "", policy=None)
    parent = fleet.tool(
        node,
        *("run", "--role", "replica", "--", sys.executable, "-m", "rig.relay_vllm"),
        *("serve", f"{name}.pid", "--port", port, "--kv-transfer-config", json.dumps(given)),
        PYTHONPATH=str(TESTS),
    )
    said = wait_for(lambda: parent.check_running() or re.search(r"config: (.*)\n", parent.log))
    engine = fleet.serve(name, model, json.loads(said[1]), port=port)
    (fleet.folder / f"{name}.pid").write_text(str(engine.process.pid))
    return parent, engine


def ends(node):
    engines = (row for row in node.tool("events", "--all") if row["subject"].startswith("engine"))
    ended = (row for row in engines if row["event"] in ("stopped", "crashed"))
    return {row["subject"]: (row["event"], row["cause"]) for row in ended}


def test_two_replicas_share_a_prefix_and_one_stops_with_no_failed_request(fleet, tiny_model):
    def ask(tokens):
        return router.post("completions", prompt=tokens, max_tokens=8, ignore_eos=True)

    def traffic():
        for seed in itertools.takewhile(lambda _: not enough.is_set(), seeds):
            answers.append(ask(prompt(seed)))

    def more_answers():
        wanted = len(answers) + 4
        wait_for(lambda: len(answers) >= wanted or any(client.done() for client in clients))

    here = fleet.sidecar("here")
    there = fleet.sidecar("there", join=here)
    parent, leaving = start_replica(fleet, there, "A", tiny_model)
    _, staying = start_replica(fleet, here, "B", tiny_model)
    router = PlainVllmRouter(fleet, flags=("--policy", "round_robin"))
    router.feed(here)
    for engine in leaving, staying:
        engine.wait_healthy()
    wait_equal(lambda: len(router.engines()), 2)
    wait_equal(lambda: [row["state"] for row in here.tool("links", "--all")], ["ready"] * 2)

    seeds, answers, enough = itertools.count(), [], threading.Event()

    def fetched():
        """Each engine gets the prompt in turn. The second may not have heard of it yet."""
        tokens = prompt(next(seeds), 1500)
        assert ask(tokens)["choices"][0]["text"] == ask(tokens)["choices"][0]["text"]
        return any(node.tool("status")["prompt_tokens"]["peer"] for node in (here, there))

    wait_for(fetched)
    assert here.run_tool("doctor", "--all").stdout == "no fault\n"

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(traffic) for _ in range(2)]
        try:
            more_answers()
            assert (parent.stop(), "A is drained\n" in parent.log) == (0, True), parent.log
            leaving.process.popen.wait(60)
            more_answers()
        finally:
            enough.set()
        for client in clients:
            client.result()
    assert [*router.engines()] == [f"127.0.0.1:{staying.port}"]
    wait_equal(here.faults, {})

    assert ends(here) == {"engine A": ("stopped", "")}


def start_whole(fleet, node, *words):
    """`kvlink run` with vLLM as its child."""
    engine = Endpoint()
    engine.process = fleet.run(
        f"whole-{engine.port}",
        [
            *(BIN / "kvlink", "run", "--socket", node.socket, "--role", "replica", "--"),
            *words,
            *("--host", "127.0.0.1", "--port", engine.port, *Server.FLAGS),
        ],
        vllm_environment(),
    )
    return engine


def test_an_engine_that_differs_then_hangs_and_then_crashes_is_named_each_time(fleet, tiny_model):
    """It is vLLM's `api_server`, with a connector that `kvlink run` must put beside KVLink."""
    here = fleet.sidecar("here")
    there = fleet.sidecar("there", join=here)
    shutil.copytree(tiny_model, other := fleet.folder / "tokenizer")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["cat"], ids["dog"] = ids["dog"], ids["cat"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    store = {"kv_connector": "OffloadingConnector", "kv_connector_module_path": "rig.offloading"}
    odd = start_whole(
        *(fleet, there, sys.executable, "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", tiny_model, "--tokenizer", other, f"--kv-transfer-config={json.dumps(store)}"),
        "--kv-transfer-config.engine_id=odd",
        *("--max-model-len", 256, "--api-key", "a secret", "--chat-template", "{{ messages }}"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    )
    transfer = transfer_config("usual", "kv_both", here.socket, kvlink_replica=True)
    fleet.serve("usual", tiny_model, transfer, env={"VLLM_API_KEY": "its secret"}).wait_healthy()
    odd.wait_healthy()

    def differences():
        said = there.run_tool("doctor", "--json", check=False).stdout
        assert "secret" not in said
        return set(re.findall(r"'odd' has --(\S+)", said))

    wait_equal(
        differences, {"max-model-len", "api-key", "chat-template", "tool-call-parser", "tokenizer"}
    )

    family = psutil.Process(odd.process.pid).children(recursive=True)
    (worker,) = (process for process in family if "Worker" in process.name())
    worker.suspend()
    wait_for(lambda: "'odd'" in here.faults("--all").get("hung", ""))
    worker.kill()
    event, cause = wait_for(lambda: ends(here).get("engine odd"))
    assert (event, cause.startswith("its worker pp0-tp0 ended")) == ("crashed", True), cause
    assert odd.process.popen.wait(120) != 0


def test_a_headless_node_joins_with_no_id_or_address_typed_and_loads_a_prefix(fleet, tiny_model):
    here = fleet.sidecar("here")
    there = fleet.sidecar("there", join=here)
    serve = (
        *(BIN / "vllm", "serve", tiny_model, "-dp", 2, "-dpl", 1),
        *("-dpa", "127.0.0.1", "-dpp", free_port()),
    )
    start_whole(fleet, there, *serve, "--headless", "--data-parallel-start-rank", 1)
    head = start_whole(fleet, here, *serve, "--api-server-count", 1).wait_healthy()
    address = f"127.0.0.1:{head.port}"
    wait_equal(
        lambda: [
            (r["engine_id"][-4:], r["nodes"], r["http_address"]) for r in here.rows("engines")
        ],
        [("_dp0", ["here"], address), ("_dp1", ["there"], address)],
    )

    def text(rank, tokens):
        on_rank = {"X-data-parallel-rank": str(rank)}
        answer = head.post("completions", on_rank, prompt=tokens, max_tokens=8, ignore_eos=True)
        return answer["choices"][0]["text"]

    def fetched():
        tokens = prompt(next(seeds), 1500)
        assert text(0, tokens) == text(1, tokens)
        return there.tool("status")["prompt_tokens"]["peer"]

    seeds = itertools.count()
    wait_for(fetched)
    assert head.process.stop() == 0
