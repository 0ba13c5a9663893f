"""The commands of docs/install.md, as they stand there, on two machines with real vLLM.

The other tests use that fleet too: what its Prometheus scrapes, and which role it says to scale.
"""

import importlib.util
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from rig.clone import run
from rig.fleet import Fleet
from rig.images import download_wheels
from rig.machines import HOME, machine, need_containers
from rig.namespace import lan
from rig.processes import BIN, ROOT, scrape
from rig.prometheus import Prometheus, PrometheusApi, selectors, shipped_queries
from rig.serve import START_TIMEOUT, Endpoint
from rig.waiting import wait_equal, wait_for

pytestmark = pytest.mark.timeout(1200)

# The cache holds 10 prompts, and an engine runs one at a time.
MODEL = (
    "/model --served-model-name tiny --enforce-eager --dtype bfloat16 --max-num-seqs 1 "
    f"--kv-cache-memory-bytes {32 << 20} --kv-transfer-config.kv_buffer_device=cpu --api-key secret"
)
PROMPT_TOKENS, CLIENTS = 1500, 32
ON_A_CPU = (
    "OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 VLLM_TARGET_DEVICE=cpu VLLM_NO_USAGE_STATS=1 "
    "VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo "
    "UCX_TLS=tcp UCX_NET_DEVICES=eth0 PYTHONPATH=/clone/tests"
)
KEY = {"Authorization": "Bearer secret"}


def commands_of_the_page():
    """A list for each node."""
    blocks = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs/install.md").read_text(), re.S)
    return [re.split(r"(?<!\\)\n", block) for block in blocks]


def provide(node):
    """What the page says that a node needs. Its vLLM and router are those of the tests."""
    node.shell("python3 -m venv --without-pip /opt/vllm")
    node.write("opt/vllm/lib/python3.11/site-packages/lent.pth", "/lent\n")
    python = "#!/opt/vllm/bin/python\n"
    node.write("opt/vllm/bin/pip", (BIN / "pip").read_text().replace("#!", f"{python}#", 1), 0o755)
    node.write("opt/vllm/bin/smg", (BIN / "smg").read_text().replace("#!", f"{python}#", 1), 0o755)
    forking = '#!/bin/sh\nexec /opt/vllm/bin/python -m rig.forking_vllm "$@"\n'
    node.write("opt/vllm/bin/vllm", forking, 0o755)
    drop_in = "etc/systemd/system/kvlink-engine@.service.d/test.conf"
    node.write(drop_in, f"[Service]\nEnvironment={ON_A_CPU}\n")


def type_in(node, command, nodes):
    """The machines have no sudo and no ssh, so the test does those two things itself."""
    if copy := re.fullmatch(r"scp -r ~(\S+) ([\d.]+):", command):
        (other,) = (each for each in nodes if each.place.host == copy[2])
        return run("cp", "-a", f"{node.root}{HOME}{copy[1]}", f"{other.root}{HOME}")
    variables = {"MODEL": MODEL, "KEY": "of-the-admin", "KVLINK_ENGINE_API_KEY": "secret"}
    return node.shell(command.removeprefix("sudo "), command.startswith("sudo "), **variables)


class Api(Endpoint):
    def __init__(self, host, port):
        self.url = f"http://{host}:{port}"

    def complete(self, prompt, max_tokens):
        answer = self.post(
            "completions", KEY, prompt=prompt, max_tokens=max_tokens, ignore_eos=True
        )
        return answer["choices"][0]["text"]


def digits(seed):
    """Each is one token."""
    return "".join(random.Random(seed).choices("0123456789", k=PROMPT_TOKENS))


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    need_containers()
    if sys.version_info[:2] != (3, 11):
        pytest.skip("lends its packages to Debian's Python 3.11")
    folder = tmp_path_factory.mktemp("set-up")
    download_wheels(folder / "wheels")
    run("cp", "-r", "--no-preserve=mode", tiny_model, folder / "model")
    lent = Path(importlib.util.find_spec("vllm").origin).parents[1]
    binds = f"--bind-ro={lent}:/lent", f"--bind-ro={folder}/model:/model"
    with ExitStack() as stack:
        places = stack.enter_context(lan(2))
        first, second = nodes = [
            stack.enter_context(machine(folder / f"gpu-{n}", place, folder / "wheels", *binds))
            for n, place in enumerate(places, 1)
        ]
        stack.callback(lambda: [print(node.shell("journalctl -n 150")) for node in nodes])
        on_first, (*on_second, check) = commands_of_the_page()
        with ThreadPoolExecutor() as pool:  # The second node needs only the certificates.
            for node in nodes:
                provide(node)
            for command in on_first:
                type_in(first, command, nodes)
                if command.startswith("scp"):
                    beside = pool.submit(lambda: [type_in(second, c, nodes) for c in on_second])
            beside.result()
        stack.enter_context(places[0].entered())
        fast = Prometheus(
            stack.enter_context(Fleet()), SimpleNamespace(metrics_address="10.0.0.2:7411")
        )

        def offered():
            for node in nodes:
                assert not re.search("=[1-9]", node.shell("systemctl show -p NRestarts 'kvlink-*'"))
            return fast.by("role", "kvlink_offered_engines") == {"prefill": 1, "decode": 1}

        wait_for(offered, "both engines to be offered", START_TIMEOUT, longest_pause=1)
        router = Api("10.0.0.1", 30000)
        wait_equal(lambda: router.status("/readiness"), 200)
        yield SimpleNamespace(
            router=router, prometheus=fast, first=first, check=lambda: type_in(second, check, nodes)
        )


def test_the_page_has_at_most_ten_commands():
    commands = [command for of_node in commands_of_the_page() for command in of_node]
    assert len(commands) <= 10
    assert not re.search(r"[;&|>`]|\$\(", "".join(commands))  # Each is one, and edits no file.


def test_a_request_through_the_router_takes_its_kv_from_one_node_to_the_other(site):
    text = site.router.complete(digits("one"), 12)
    assert text == Api("10.0.0.1", 8000).complete(digits("one"), 12)
    loaded = "http://10.0.0.2:8000/metrics", "vllm:prompt_tokens_by_source_total"
    wait_equal(lambda: scrape(*loaded, source="external_kv_transfer"), PROMPT_TOKENS)
    wait_for(lambda: scrape("http://10.0.0.2:7411/metrics", "kvlink_read_bytes_total"))
    assert site.check() == "no fault\n"
    assert (site.router.status("/v1/models"), site.router.status("/workers")) == (200, 401)


def test_a_feed_that_is_frozen_costs_no_request(site):
    def offered():
        site.router.complete(digits("frozen")[:100], 1)
        return site.prometheus.values("kvlink_offered_engines")

    site.first.shell("systemctl kill -s STOP kvlink-feed@main")
    wait_equal(offered, [])  # By then vllm-router would have forgotten its engines.
    site.first.shell("systemctl restart --no-block kvlink-feed@main")
    wait_equal(offered, [1, 1])


@contextmanager
def crowd(router, max_tokens):
    """Each client sends its next request when the last is answered. Gives the threads."""
    over = threading.Event()

    def client(number):
        with suppress(OSError):  # The fleet ends with requests under way.
            for turn in range(10**6):
                if over.is_set():
                    return
                router.complete(digits(f"{max_tokens} {number} {turn}"), max_tokens)

    threads = [threading.Thread(target=client, args=[n], daemon=True) for n in range(CLIENTS)]
    for thread in threads:
        thread.start()
    try:
        yield threads
    finally:
        over.set()


def scaling(prometheus):
    """The rules' values, in one query so that they are of one evaluation."""
    found = {"waiting": {}, "backlog": {}, "demand": {}, "held_kv": {}}
    query = f'{{__name__=~"kvlink:({"|".join(found)})"}}'
    for series in prometheus.api("query", query=query, time=time.time() - 0.5)["result"]:
        name, role = series["metric"]["__name__"], series["metric"].get("role")
        found[name.removeprefix("kvlink:")][role] = float(series["value"][1])
    return SimpleNamespace(**found, held=found["held_kv"].get(None, 0))


def once(prometheus, condition):
    def look():
        return len((now := scaling(prometheus)).demand) == 2 and condition(now) and now

    print(now := wait_for(look))
    return now


def test_short_answers_call_for_prefillers(site):
    with crowd(site.router, 1) as clients:
        now = once(site.prometheus, lambda now: sum(now.waiting.values()) > CLIENTS * 0.7)
    for client in clients:
        client.join()
    assert now.backlog["prefill"] > CLIENTS / 2 > 4 * now.backlog["decode"]
    assert now.demand["prefill"] > now.backlog["prefill"]
    assert now.held < 0.5


def test_long_answers_call_for_decoders_although_the_prefillers_have_a_queue_too(site):
    with crowd(site.router, 500):
        now = once(site.prometheus, lambda now: now.held > 0.8 and now.waiting["prefill"] > 4)
    assert now.backlog["prefill"] == 0
    assert now.demand["decode"] > now.backlog["decode"] > CLIENTS * 0.7


def test_every_shipped_query_finds_its_series_in_the_pages_own_prometheus(site):
    prometheus = PrometheusApi("127.0.0.1:7412")
    wait_equal(lambda: prometheus.by("role", 'up{job="vllm"}'), {"prefill": 1, "decode": 1})
    wait_equal(lambda: prometheus.by("node", 'up{job="kvlink"}'), {"gpu-1": 1, "gpu-2": 1})
    with pytest.raises(OSError, match="HTTP Error 4"):
        site.router.complete("too long", 10**7)
    wait_for(
        lambda: prometheus.values('smg_http_responses_total{path=~"/v1/.*", status_code="400"}')
    )
    for selector in {selector for query in shipped_queries() for selector in selectors(query)}:
        if not selector.startswith("vllm_router_"):
            wait_for(lambda s=selector: prometheus.values(s), f"a series that matches {selector}")
