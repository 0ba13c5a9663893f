"""A shipped folder of manifests, applied to a real cluster."""

import json
import os
import random
import re
import string
import threading
from contextlib import contextmanager, suppress

import psutil

from rig.certificates import DAY, Authority
from rig.images import CACHE
from rig.processes import ROOT, scrape, vllm_environment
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
HOST = "kubernetes.io/hostname"
NO_RETRIES = "--disable-retries", "--disable-circuit-breaker"
PATIENCE = 240  # Generous, and less than the time that a drain may take.


class Deployment:
    """One of the shipped folders, changed in where its pods go and in what they serve.

    The first kind of engine is not told its address, so that `kvlink run` must find it.
    """

    def __init__(self, kubernetes, name, model):
        self.cluster, self.name, self._model = kubernetes, name, model
        kubernetes.kubectl("create", "namespace", name)
        tls = Authority(kubernetes.folder / f"{name}-ca").issue(f"{name}-tls", 30 * DAY)
        self.kubectl("create", "secret", "generic", "kvlink-tls", f"--from-file={tls}")
        self.kubectl("create", "secret", "generic", "kvlink-router", "--from-literal=key=a-secret")

    def kubectl(self, *arguments):
        return self.cluster.kubectl("-n", self.name, *arguments)

    def pods(self, selector):
        return self.cluster.get("pods", "-n", self.name, "-l", selector)

    def install_chart(self):
        self.cluster.do("helm", "install", "kvlink", ROOT / "deploy/helm/kvlink", "-n", self.name)
        self.settle("daemonset/kvlink")

    def apply(self, nodes, host_network=False, router_flags=()):
        """By Deployment, `nodes` has the node of its one pod, or None for a pod on each."""
        first, self._last = next(iter(nodes)), [*nodes][-1]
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
            role: [*additions, ("nodeSelector", {HOST: node}) if node else _spread(role)]
            for role, node in nodes.items()
        }
        patches["router"] = [("containers/0/args/-", f) for f in (*NO_RETRIES, *router_flags)]
        untold = [
            {"op": "test", "path": ADDRESS, "value": ADDRESS_FLAG},
            {"op": "remove", "path": ADDRESS},
        ]
        (folder := self.cluster.folder / self.name).mkdir()
        overlay = {
            "resources": [os.path.relpath(ROOT / "deploy/kubernetes" / self.name, folder)],
            "replicas": [{"name": name, "count": 1 if at else 2} for name, at in nodes.items()],
            "configMapGenerator": [
                {"name": "engines", "behavior": "merge", "literals": [*map("=".join, env.items())]}
            ],
            "patches": [
                _patch(first, untold),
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
        spec = {"nodeSelector": {HOST: node}}
        patch = json.dumps({"spec": {"template": {"spec": spec}}})
        self.kubectl("patch", workload, "--patch", patch)

    def run_tool(self, *arguments):
        """In an engine's pod, with the tool that its image has."""
        return self.cluster.attempt(
            *("kubectl", "-n", self.name, "exec", f"deployment/{self._last}", "-c", "vllm", "--"),
            *("kvlink", *arguments),
        )

    def tool(self, *arguments):
        done = self.run_tool(*arguments, "--json")
        return json.loads(done.stdout or json.dumps(done.stderr))

    def pd_link(self):
        (link,) = (link for link in self.tool("links") if not link["for_prefixes"])
        return link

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
        """By the decoder, or by all replicas."""
        urls = [
            f"http://{pod['status']['podIP']}:{port['containerPort']}/metrics"
            for pod in self.pods(f"app={self._last}")
            for port in pod["spec"]["containers"][0]["ports"]
        ]
        counter = "vllm:prompt_tokens_by_source_total"
        with self.cluster.control.entered():
            return sum(scrape(url, counter, source="external_kv_transfer") for url in urls)

    def router(self):
        """To be asked from a node's network."""
        router = Endpoint()
        service = self.kubectl("get", "service/router", "-o=jsonpath={.spec.clusterIP}")
        router.url = f"http://{service}:8000"
        return router

    @contextmanager
    def under_load(self, same_decoder=True):
        """Afterwards no request has failed, and each has loaded its whole prompt's KV.

        A decoder's count ends with it, so after a change of decoder only the last loads show.
        """
        before = self.loaded_tokens()
        with self.without_failure() as outcomes:
            yield
        if same_decoder:
            wait_equal(lambda: self.loaded_tokens() - before, sum(outcomes))
        else:
            wait_for(lambda: self.loaded_tokens() >= sum(outcomes[-5:]), "the last loads")

    @contextmanager
    def without_failure(self):
        """Sends new prompts meanwhile, and yields the growing list of their lengths."""
        router, over, outcomes = self.router(), threading.Event(), []

        def keep_asking():
            with self.cluster.machines[0].entered():
                while not over.wait(0.2):
                    try:
                        answer = router.post("completions", prompt=new_text(300), max_tokens=4)
                        outcomes.append(answer["usage"]["prompt_tokens"])
                    except OSError as error:
                        outcomes.append(error)

        (asking := threading.Thread(target=keep_asking)).start()
        try:
            wait_for(lambda: outcomes, "a first request", 200)
            yield outcomes
            goal = len(outcomes) + 5
            wait_for(lambda: len(outcomes) >= goal, "more requests", PATIENCE)
        finally:
            over.set()
            asking.join()
        assert [outcome for outcome in outcomes if isinstance(outcome, OSError)] == []
        print(f"{self.name}: {len(outcomes)} requests, and none failed")

    def assert_never_restarted(self):
        for status in (pod["status"] for pod in self.pods("")):
            for container in *status["containerStatuses"], *status["initContainerStatuses"]:
                assert container["restartCount"] == 0, container


def new_text(tokens):
    """SMG takes no token ids. Each digit is a token."""
    return "".join(random.choices(string.digits, k=tokens))


def _adding(changes):
    return [{"op": "add", "path": f"/spec/template/spec/{at}", "value": v} for at, v in changes]


def _spread(app):
    rule = {"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule"}
    among = {
        "labelSelector": {"matchLabels": {"app": app}},
        "matchLabelKeys": ["pod-template-hash"],
    }
    return "topologySpreadConstraints", [rule | among]


def _patch(name, steps):
    return {"target": {"kind": "Deployment", "name": name}, "patch": json.dumps(steps)}
