"""Both forms under real kubelets, with real vLLM on the CPU, behind the example's router.

The router does not retry, and each request must load all its KV.
"""

import json
import os
import re
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from kvlink_sidecar.feeds.reports import SILENT_FEED_PATIENCE
from rig.certificates import DAY, Authority
from rig.images import CACHE
from rig.model import prompt
from rig.processes import ROOT, free_port, scrape, vllm_environment
from rig.serve import Endpoint
from rig.waiting import wait_equal, wait_for

ON_A_CPU = (
    *("--served-model-name=tiny", "--enforce-eager", "--dtype=bfloat16"),
    *(f"--kv-cache-memory-bytes={64 << 20}", "--gpu-memory-utilization=0.1"),
)
ADDRESS = "/spec/template/spec/containers/0/args/2"
ADDRESS_FLAG = (
    "--kv-transfer-config.kv_connector_extra_config.kvlink_http_address=[$(POD_IP)]:$(API_PORT)"
)
PATIENCE = 240  # Generous, and less than the time that a drain may take.


class Deployment:
    """One of the shipped folders, changed in where its pods go and in what they serve.

    The prefiller is not told its address, so that `kvlink run` must find it.
    """

    def __init__(self, kubernetes, name, model):
        self.cluster, self.name, self._model = kubernetes, name, model
        kubernetes.kubectl("create", "namespace", name)
        tls = Authority(kubernetes.folder / f"{name}-ca").issue(f"{name}-tls", 30 * DAY)
        self.kubectl("create", "secret", "generic", "kvlink-tls", f"--from-file={tls}")

    def kubectl(self, *arguments):
        return self.cluster.kubectl("-n", self.name, *arguments)

    def pods(self, selector):
        return self.cluster.get("pods", "-n", self.name, "-l", selector)

    def apply(self, nodes, host_network=False):
        kept = "OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE", "VLLM_CPU_OMP_THREADS_BIND"
        env = {name: vllm_environment()[name] for name in (*kept, "VLLM_NO_USAGE_STATS")}
        env |= {"MODEL": "/model", "GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "eth0"}
        # Or each engine would compile its Python and inspect the model's class again.
        env |= {"PYTHONPYCACHEPREFIX": "/cache/bytecode", "VLLM_CACHE_ROOT": "/cache/vllm"}
        cache = {"path": str(CACHE / "engines"), "type": "DirectoryOrCreate"}
        additions = [
            ("hostNetwork", host_network),
            ("volumes/-", {"name": "model", "hostPath": {"path": str(self._model)}}),
            ("containers/0/volumeMounts/-", {"name": "model", "mountPath": "/model"}),
            ("volumes/-", {"name": "cache", "hostPath": cache}),
            ("containers/0/volumeMounts/-", {"name": "cache", "mountPath": "/cache"}),
            *(("containers/0/args/-", flag) for flag in ON_A_CPU),
        ]
        patches = {
            role: [*additions, ("nodeSelector", {"kubernetes.io/hostname": node})]
            for role, node in nodes.items()
        }
        patches["router"] = [("containers/0/args/-", "--disable-retries")]
        untold = [
            {"op": "test", "path": ADDRESS, "value": ADDRESS_FLAG},
            {"op": "remove", "path": ADDRESS},
        ]
        (folder := self.cluster.folder / self.name).mkdir()
        overlay = {
            "resources": [os.path.relpath(ROOT / "deploy/kubernetes" / self.name, folder)],
            "replicas": [{"name": "prefiller", "count": 1}],
            "configMapGenerator": [
                {"name": "engines", "behavior": "merge", "literals": [*map("=".join, env.items())]}
            ],
            "patches": [
                _patch("prefiller", untold),
                *(_patch(name, _adding(changes)) for name, changes in patches.items()),
            ],
        }
        (folder / "kustomization.yaml").write_text(json.dumps(overlay))
        self.kubectl("apply", "--validate=strict", "-k", folder)
        for name in patches:
            self.settle(f"deployment/{name}")

    def settle(self, workload):
        self.kubectl("rollout", "status", workload, "--timeout=900s")
        wait_for(
            lambda: not any("deletionTimestamp" in p["metadata"] for p in self.pods("")),
            "the old pods to end",
            400,
        )

    def roll(self, *workloads):
        self.kubectl("rollout", "restart", *workloads)
        for workload in workloads:
            self.settle(workload)

    def place(self, workload, node):
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}}
        patch = json.dumps({"spec": {"template": {"spec": spec}}})
        self.kubectl("patch", workload, "--patch", patch)

    def run_tool(self, *arguments):
        """In the decoder's pod, with the tool that its image has."""
        return self.cluster.attempt(
            *("kubectl", "-n", self.name, "exec", "deployment/decoder", "-c", "vllm", "--"),
            *("kvlink", *arguments),
        )

    def tool(self, *arguments):
        done = self.run_tool(*arguments, "--json")
        return json.loads(done.stdout or json.dumps(done.stderr))

    def wait_until_well(self):
        wait_equal(lambda: self.tool("doctor", "--all"), [], PATIENCE)

    def readiness(self):
        """Each pod's condition, which has the time of its last change."""
        conditions = (c for pod in self.pods("app") for c in pod["status"]["conditions"])
        return [condition for condition in conditions if condition["type"] == "Ready"]

    def probes(self):
        """For each engine, how often its kubelet has run its readiness probe."""
        counts = []
        for pod in self.pods("app in (prefiller, decoder)"):
            path = f"/api/v1/nodes/{pod['spec']['nodeName']}/proxy/metrics/probes"
            labels = f'pod="{pod["metadata"]["name"]}".*probe_type="Readiness"'
            text = self.kubectl("get", "--raw", path)
            counts.append(sum(map(int, re.findall(rf"prober_probe_total.*{labels}.* (\d+)", text))))
        return counts

    def freeze(self, container, spared=0):
        for process in self.cluster.processes(container)[spared:]:
            with suppress(psutil.NoSuchProcess):  # A probe has ended.
                process.suspend()

    def loaded_tokens(self):
        (decoder,) = self.pods("app=decoder")
        with self.cluster.control.entered():
            url = f"http://{decoder['status']['podIP']}:8200/metrics"
            return scrape(url, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    @contextmanager
    def under_load(self, same_decoder=True):
        """Afterwards no request has failed, and each has loaded its whole prompt's KV.

        A decoder's count ends with it, so after a change of decoder only the last loads show.
        """
        router, over, outcomes = Endpoint(), threading.Event(), []
        service = self.kubectl("get", "service/router", "-o=jsonpath={.spec.clusterIP}")
        router.url = f"http://{service}:8000"

        def keep_asking():
            with self.cluster.machines[0].entered():
                while not over.wait(0.2):
                    try:
                        answer = router.post(
                            "completions", prompt=prompt(os.urandom(8)), max_tokens=4
                        )
                        outcomes.append(answer["usage"]["prompt_tokens"])
                    except OSError as error:
                        outcomes.append(error)

        before = self.loaded_tokens()
        (asking := threading.Thread(target=keep_asking)).start()
        try:
            wait_for(lambda: outcomes, "a first request", 200)
            yield
            goal = len(outcomes) + 5
            wait_for(lambda: len(outcomes) >= goal, "more requests", PATIENCE)
        finally:
            over.set()
            asking.join()
        assert [outcome for outcome in outcomes if isinstance(outcome, OSError)] == []
        if same_decoder:
            wait_equal(lambda: self.loaded_tokens() - before, sum(outcomes))
        else:
            wait_for(lambda: self.loaded_tokens() >= sum(outcomes[-5:]), "the last loads")
        print(f"{self.name}: {len(outcomes)} requests, and none failed")

    def assert_never_restarted(self):
        for status in (pod["status"] for pod in self.pods("")):
            for container in *status["containerStatuses"], *status["initContainerStatuses"]:
                assert container["restartCount"] == 0, container


def _adding(changes):
    return [{"op": "add", "path": f"/spec/template/spec/{at}", "value": v} for at, v in changes]


def _patch(name, steps):
    return {"target": {"kind": "Deployment", "name": name}, "patch": json.dumps(steps)}


@pytest.fixture
def deployment(kubernetes, tiny_model, request):
    made = Deployment(kubernetes, request.param, tiny_model)
    yield made
    print(made.kubectl("get", "pods,events", "-o=wide"))  # Shown when the test has failed.
    for pod in made.pods(""):
        logs = "logs", "-n", made.name, "--all-containers", "--tail=40", pod["metadata"]["name"]
        print(kubernetes.attempt("kubectl", *logs).stdout)
    for kind in "deployments", "replicasets", "daemonsets":
        made.kubectl("delete", kind, "--all", "--cascade=orphan")
    made.kubectl("delete", "pods", "--all", "--grace-period=1")


@pytest.mark.parametrize("deployment", ["example"], indirect=True)
def test_the_chart_and_the_example_serve_through_rolling_restarts(kubernetes, deployment):
    kubernetes.kubectl("taint", "node", "node-2", "any=taint:NoSchedule")
    kubernetes.do("helm", "install", "kvlink", ROOT / "deploy/helm/kvlink", "-n", deployment.name)
    deployment.settle("daemonset/kvlink")
    sidecars = deployment.pods("app.kubernetes.io/name=kvlink")
    assert sorted(pod["spec"]["nodeName"] for pod in sidecars) == kubernetes.names
    kubernetes.kubectl("taint", "node", "node-2", "any-")

    deployment.apply({"prefiller": "node-1", "decoder": "node-2"})
    deployment.wait_until_well()
    forwarding = kubernetes.spawn(
        *("forward", kubernetes.control, "kubectl", "--kubeconfig", kubernetes.kubeconfig),
        *(
            "-n",
            deployment.name,
            "port-forward",
            "daemonset/kvlink",
            f"{(port := free_port())}:7411",
        ),
    )
    wait_for(lambda: "Forwarding" in forwarding.log)
    with kubernetes.control.entered():
        assert scrape(f"http://127.0.0.1:{port}/metrics", "kvlink_nodes", state="alive") == 2

    (first,) = deployment.tool("links")
    with deployment.under_load(same_decoder=False):
        deployment.roll("deployment/decoder", "deployment/prefiller")
    with deployment.under_load():
        deployment.roll("deployment/router")
        deployment.roll("daemonset/kvlink")
        do_without_sidecars(deployment)
    (second,) = deployment.tool("links")
    assert second["state"] == "ready"
    assert all(second[end] != first[end] for end in ("decoder", "prefiller"))
    deployment.wait_until_well()
    deployment.assert_never_restarted()
    hang_the_prefiller(deployment)


def do_without_sidecars(deployment):
    """For more probes than it takes to fail."""
    before = deployment.readiness()
    deployment.place("daemonset/kvlink", "nowhere")
    wait_equal(lambda: deployment.pods("app.kubernetes.io/name=kvlink"), [], PATIENCE)
    assert deployment.run_tool("ready").stdout.startswith("taken to be ready")
    goals = [count + 4 for count in deployment.probes()]
    wait_for(lambda: all(map(int.__ge__, deployment.probes(), goals)), "four probes", PATIENCE)
    deployment.place("daemonset/kvlink", None)
    wait_equal(lambda: len(deployment.pods("app.kubernetes.io/name=kvlink")), 2)
    deployment.settle("daemonset/kvlink")
    assert deployment.readiness() == before
    assert [condition["status"] for condition in before] == ["True"] * 3


def hang_the_prefiller(deployment):
    """Its parent lives, and would hold SIGTERM back for a drain."""

    def container():
        return deployment.pods("app=prefiller")[0]["status"]["containerStatuses"][0]

    assert "run" in deployment.cluster.processes(container())[0].cmdline()
    deployment.freeze(container(), spared=1)
    wait_for(lambda: container()["restartCount"], "a restart", PATIENCE)


@pytest.mark.parametrize("deployment", ["in-pod"], indirect=True)
def test_sidecars_in_the_pods_share_a_nodes_network(deployment):
    deployment.apply({"prefiller": "node-1", "decoder": "node-1"}, host_network=True)
    deployment.wait_until_well()
    assert len(deployment.tool("nodes")) == 3
    with deployment.under_load():
        deployment.place("deployment/prefiller", "node-2")
        deployment.roll("deployment/router")
        deployment.settle("deployment/prefiller")
    deployment.wait_until_well()
    deployment.assert_never_restarted()
    kill_the_routers_pod(deployment)


def kill_the_routers_pod(deployment):
    """Frozen first, so that its sidecar tells nobody. A drain then does not wait for its feed."""
    (router,) = deployment.pods("app=router")
    name, status = router["metadata"]["name"], router["status"]
    for container in *status["initContainerStatuses"], *status["containerStatuses"]:
        deployment.freeze(container)
    deployment.kubectl("delete", "pod", name, "--grace-period=1")
    deployment.settle("deployment/router")
    wait_equal(lambda: {n["name"]: n["state"] for n in deployment.tool("nodes")}[name], "dead")
    drain = deployment.run_tool("drain", "--timeout", f"{SILENT_FEED_PATIENCE - 1}s")
    assert drain.returncode == 0, drain.stdout + drain.stderr
