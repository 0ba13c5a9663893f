"""Both forms under real kubelets, with real vLLM on the CPU, behind the example's router."""

import json
import os
import threading
from contextlib import contextmanager

import pytest

from rig.certificates import DAY, Authority
from rig.model import prompt
from rig.processes import ROOT, free_port, scrape, vllm_environment
from rig.serve import Endpoint
from rig.waiting import wait_equal, wait_for

ON_A_CPU = (
    *("--served-model-name=tiny", "--enforce-eager", "--dtype=bfloat16"),
    *(f"--kv-cache-memory-bytes={64 << 20}", "--gpu-memory-utilization=0.1"),
)


class Deployment:
    """One of the shipped folders, changed only in where its pods go and in what they serve."""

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
        additions = [
            ("hostNetwork", host_network),
            ("volumes/-", {"name": "model", "hostPath": {"path": str(self._model)}}),
            ("containers/0/volumeMounts/-", {"name": "model", "mountPath": "/model"}),
            *(("containers/0/args/-", flag) for flag in ON_A_CPU),
        ]
        patches = {
            role: [*additions, ("nodeSelector", {"kubernetes.io/hostname": node})]
            for role, node in nodes.items()
        }
        patches["router"] = [("containers/0/args/-", "--disable-retries")]
        (folder := self.cluster.folder / self.name).mkdir()
        overlay = {
            "resources": [os.path.relpath(ROOT / "deploy/kubernetes" / self.name, folder)],
            "replicas": [{"name": "prefiller", "count": 1}],
            "configMapGenerator": [
                {"name": "engines", "behavior": "merge", "literals": [*map("=".join, env.items())]}
            ],
            "patches": [_adding(name, changes) for name, changes in patches.items()],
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

    def roll(self, workload):
        self.kubectl("rollout", "restart", workload)
        self.settle(workload)

    def tool(self, *arguments):
        """In the decoder's pod, with the tool that its image has."""
        done = self.cluster.attempt(
            *("kubectl", "-n", self.name, "exec", "deployment/decoder", "-c", "vllm", "--"),
            *("kvlink", *arguments, "--json"),
        )
        return json.loads(done.stdout or json.dumps(done.stderr))

    def loaded_tokens(self):
        (decoder,) = self.pods("app=decoder")
        with self.cluster.control.entered():
            url = f"http://{decoder['status']['podIP']}:8200/metrics"
            return scrape(url, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    @contextmanager
    def under_load(self, same_decoder=True):
        """Afterwards no request has failed, and each has loaded its whole prompt's KV.

        Only a decoder that stays can say the latter, as its count ends with it.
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
            wait_for(lambda: len(outcomes) >= goal, "more requests")
        finally:
            over.set()
            asking.join()
        assert [outcome for outcome in outcomes if isinstance(outcome, OSError)] == []
        if same_decoder:
            wait_equal(lambda: self.loaded_tokens() - before, sum(outcomes))
        print(f"{self.name}: {len(outcomes)} requests, and none failed")

    def assert_never_restarted(self):
        for status in (pod["status"] for pod in self.pods("")):
            for container in *status["containerStatuses"], *status["initContainerStatuses"]:
                assert container["restartCount"] == 0, container


def _adding(name, changes):
    steps = [{"op": "add", "path": f"/spec/template/spec/{at}", "value": v} for at, v in changes]
    return {"target": {"kind": "Deployment", "name": name}, "patch": json.dumps(steps)}


@pytest.fixture
def deployment(kubernetes, tiny_model, request):
    made = Deployment(kubernetes, request.param, tiny_model)
    yield made
    print(made.kubectl("get", "pods,events", "-o=wide"))  # Shown when the test has failed.
    for pod in made.pods(""):
        logs = "logs", "-n", made.name, "--all-containers", "--tail=40", pod["metadata"]["name"]
        print(kubernetes.attempt("kubectl", *logs).stdout)
    for kind in "deployments", "daemonsets":  # A drain needs its sidecar.
        made.kubectl("delete", kind, "--all", "--cascade=foreground")


@pytest.mark.parametrize("deployment", ["example"], indirect=True)
def test_the_chart_and_the_example_serve_through_rolling_restarts(kubernetes, deployment):
    kubernetes.kubectl("taint", "node", "node-2", "any=taint:NoSchedule")
    kubernetes.do("helm", "install", "kvlink", ROOT / "deploy/helm/kvlink", "-n", deployment.name)
    deployment.settle("daemonset/kvlink")
    sidecars = deployment.pods("app.kubernetes.io/name=kvlink")
    assert sorted(pod["spec"]["nodeName"] for pod in sidecars) == kubernetes.names
    kubernetes.kubectl("taint", "node", "node-2", "any-")

    deployment.apply({"prefiller": "node-1", "decoder": "node-2"})
    wait_equal(lambda: deployment.tool("doctor", "--all"), [])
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
        deployment.roll("deployment/decoder")
    with deployment.under_load():
        deployment.roll("deployment/router")
        deployment.roll("daemonset/kvlink")
        deployment.roll("deployment/prefiller")
    (second,) = deployment.tool("links")
    assert second["state"] == "ready"
    assert all(second[end] != first[end] for end in ("decoder", "prefiller"))
    wait_equal(lambda: deployment.tool("doctor", "--all"), [])
    deployment.assert_never_restarted()


@pytest.mark.parametrize("deployment", ["in-pod"], indirect=True)
def test_sidecars_in_the_pods_share_a_nodes_network(deployment):
    deployment.apply({"prefiller": "node-1", "decoder": "node-1"}, host_network=True)
    wait_equal(lambda: deployment.tool("doctor", "--all"), [])
    assert len(deployment.tool("nodes")) == 3
    with deployment.under_load():
        moved = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-2"}}}
        patch = json.dumps({"spec": {"template": moved}})
        deployment.kubectl("patch", "deployment/prefiller", "--patch", patch)
        deployment.settle("deployment/prefiller")
    wait_equal(lambda: deployment.tool("doctor", "--all"), [])
    deployment.assert_never_restarted()
