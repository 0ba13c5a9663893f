"""The shipped files, before a real API server: strict validation, and Pod Security."""

import itertools
import re

import pytest
import yaml

from rig.processes import ROOT

_numbers = itertools.count()


def objections(kubernetes, manifests, level):
    """What Pod Security has against the pods, once every object has passed strict validation."""
    namespace = f"admission-{next(_numbers)}"
    kubernetes.kubectl("create", "namespace", namespace)
    kubernetes.kubectl("label", "ns", namespace, f"pod-security.kubernetes.io/enforce={level}")
    kubernetes.kubectl("wait", "-n", namespace, "--for=create", "serviceaccount/default")
    dry = "create", "-n", namespace, "--dry-run=server", "--validate=strict", "-f", "-"
    kubernetes.kubectl(*dry, given=manifests)
    found = set()
    for workload in yaml.safe_load_all(manifests):
        if template := workload.get("spec", {}).get("template"):
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
            done = kubernetes.attempt("kubectl", *dry, given=yaml.dump(template | pod))
            assert not done.returncode or "violates PodSecurity" in done.stderr, done.stderr
            found.update(re.findall(r"[:,] ([\w -]+) \(", done.stderr.partition("PodSecurity")[2]))
    return found


@pytest.mark.parametrize("form", ["chart", "example", "replicas"])
def test_a_sidecar_on_each_node_needs_the_privileged_level(kubernetes, form):
    if form == "chart":
        manifests = kubernetes.do("helm", "template", "kvlink", ROOT / "deploy/helm/kvlink")
    else:
        manifests = kubernetes.kubectl("kustomize", ROOT / "deploy/kubernetes" / form)
    assert objections(kubernetes, manifests, "privileged") == set()
    assert "hostPath volumes" in objections(kubernetes, manifests, "baseline")


def test_a_sidecar_in_each_pod_is_baseline_but_for_ipc_lock(kubernetes):
    manifests = kubernetes.kubectl("kustomize", ROOT / "deploy/kubernetes/in-pod")
    assert objections(kubernetes, manifests, "privileged") == set()
    assert objections(kubernetes, manifests, "baseline") == {"non-default capabilities"}
    assert objections(kubernetes, manifests.replace("- IPC_LOCK", "  []"), "baseline") == set()
