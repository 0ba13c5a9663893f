"""Each shipped form under real kubelets, with real vLLM on the CPU, behind the example's router.

The router does not retry, and each request must load all its KV.
"""

import pytest

from kvlink_sidecar.feeds.reports import SILENT_FEED_PATIENCE
from rig.kustomized import PATIENCE, Deployment, new_text
from rig.processes import free_port, scrape
from rig.waiting import wait_equal, wait_for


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
    deployment.install_chart()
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

    first = deployment.pd_link()
    with deployment.under_load(same_decoder=False):
        deployment.roll("deployment/decoder", "deployment/prefiller")
    with deployment.under_load():
        deployment.roll("deployment/router")
        deployment.roll("daemonset/kvlink")
        do_without_sidecars(deployment)
    second = deployment.pd_link()
    assert second["state"] == "ready"
    assert all(second[end] != first[end] for end in ("decoder", "prefiller"))
    deployment.wait_until_well()
    deployment.assert_never_restarted()
    with kubernetes.machines[0].entered():
        assert deployment.router().status("/workers") == 401
    freeze_the_feed(deployment)
    hang_the_prefiller(deployment)


def freeze_the_feed(deployment):
    """For 40 requests, which take longer than vllm-router would keep its engines."""
    (router,) = deployment.pods("app=router")
    (feed,) = (c for c in router["status"]["containerStatuses"] if c["name"] == "feed")
    deployment.freeze(feed)
    with deployment.without_failure() as outcomes:
        wait_for(lambda: len(outcomes) >= 40, "40 requests", PATIENCE)
    for process in deployment.cluster.processes(feed):
        process.resume()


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


@pytest.mark.parametrize("deployment", ["replicas"], indirect=True)
def test_replicas_share_prefixes_across_nodes_and_serve_through_a_roll(kubernetes, deployment):
    deployment.install_chart()
    deployment.apply({"replica": None}, router_flags=["--policy=round_robin"])
    load_a_prefix_from_the_other_node(deployment)
    with deployment.without_failure():
        deployment.roll("deployment/replica")
        deployment.roll("daemonset/kvlink")
    load_a_prefix_from_the_other_node(deployment)
    deployment.assert_never_restarted()


def load_a_prefix_from_the_other_node(deployment):
    nodes = sorted(pod["spec"]["nodeName"] for pod in deployment.pods("app=replica"))
    assert nodes == deployment.cluster.names
    deployment.wait_until_well()
    router = deployment.router()

    def asked_of_both():
        before, ask = deployment.loaded_tokens(), {"prompt": new_text(1100)}
        texts = set()
        for _ in nodes:
            with deployment.cluster.machines[0].entered():
                texts.add(router.post("completions", max_tokens=4, **ask)["choices"][0]["text"])
            loaded = deployment.loaded_tokens() - before
        assert len(texts) == 1
        return loaded >= 1024

    wait_for(asked_of_both, "a replica to load the other's prefix", PATIENCE)
    deployment.wait_until_well()
