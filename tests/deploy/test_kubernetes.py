"""The chart and the example, with no cluster. `make test-kubernetes` runs them on one."""

import os
import re
import subprocess

import pytest
import yaml

from kvlink_connector.settings import read_settings
from kvlink_proto.command import read
from kvlink_sidecar.run.transfer import Connector
from rig.certificates import Authority
from rig.clone import run
from rig.processes import BIN, ROOT
from rig.programs import need

CHART = ROOT / "deploy/helm/kvlink"


def render(*settings):
    need("helm")
    flags = [f"--set={setting}" for setting in settings]
    run("helm", "lint", "--strict", CHART, *flags)
    rendered = run("helm", "template", "fleet", CHART, "--namespace", "serving", *flags)
    return {item["kind"]: item for item in yaml.safe_load_all(rendered)}


def check_sidecar(container, tmp_path, pod_ip):
    """Expands the command line as the kubelet would, and returns it once `--check` has passed."""
    fields = {"status.podIP": pod_ip, "spec.nodeName": "gpu-1", "metadata.name": "pod-1"}
    env = {
        v["name"]: v.get("value") or fields[v["valueFrom"]["fieldRef"]["fieldPath"]]
        for v in container["env"]
    }
    arguments = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], a) for a in container["args"]]
    for mount in container["volumeMounts"]:
        if mount["name"] == "tls":
            secret = str(Authority(tmp_path / "ca").issue("tls"))
            arguments = [argument.replace(mount["mountPath"], secret) for argument in arguments]
    (program,) = container["command"]
    assert run(BIN / program, *arguments, "--check") == "the settings are valid\n"
    return arguments


@pytest.mark.parametrize(
    ("pod_ip", "settings"),
    [
        ("10.1.2.3", []),
        ("fd00::7", ["podMonitor.enabled=true", "extraArgs={--max-links=8}", "cluster=7"]),
        ("10.1.2.3", ["tls.secretName=", "tls.insecure=true", "ports.peers=9000"]),
    ],
)
def test_the_chart_lints_and_its_command_line_is_valid(tmp_path, pod_ip, settings):
    objects = render(*settings)
    template, seeds = objects["DaemonSet"]["spec"]["template"], objects["Service"]
    (container,) = template["spec"]["containers"]
    arguments = check_sidecar(container, tmp_path, pod_ip)

    (port,) = seeds["spec"]["ports"]
    assert f"--join={seeds['metadata']['name']}.serving.svc:{port['port']}" in arguments
    assert f"--listen=[{pod_ip}]:{port['port']}" in arguments
    assert seeds["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert template["spec"]["securityContext"]["runAsNonRoot"]
    assert ("PodMonitor" in objects) == ("podMonitor.enabled=true" in settings)


def test_the_chart_does_not_fall_back_to_plaintext_unasked():
    need("helm")
    command = ["helm", "template", CHART, "--set=tls.secretName="]
    assert "set tls.secretName" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_example_with_the_sidecar_in_the_pod_is_valid(tmp_path):
    patch = yaml.safe_load((ROOT / "deploy/kubernetes/in-pod/sidecar.yaml").read_text())
    check_sidecar(patch["spec"]["template"]["spec"]["initContainers"][0], tmp_path, "10.1.2.3")


@pytest.mark.parametrize(
    ("name", "pod_ip", "kv_role", "address"),
    [
        ("prefiller", "10.1.2.3", "kv_producer", "10.1.2.3:8100"),
        ("decoder", "fd00::7", "kv_consumer", "[fd00::7]:8200"),
    ],
)
def test_kvlink_run_understands_the_examples_engines(name, pod_ip, kv_role, address):
    def container(file):
        text = (ROOT / f"deploy/kubernetes/example/{file}.yaml").read_text()
        return yaml.safe_load(text)["spec"]["template"]["spec"]["containers"][0]

    env = {variable["name"]: variable["value"] for variable in container(name)["env"]}
    env |= {"MODEL": "M", "POD_NAME": "pod-1", "POD_IP": pod_ip}
    typed = *container("engines")["command"], *container("engines")["args"]
    _, _, role, _, *words = (re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word) for word in typed)
    connector = Connector(command := read(words), role.removeprefix("--role="))
    settings = read_settings(command.transfer["kv_connector_extra_config"])
    assert (connector.engine_id, command.transfer["kv_role"]) == ("pod-1", kv_role)
    assert settings.http_address == address


def test_the_patch_for_cuda_ipc_runs_the_same_command_on_the_pods_own_gpus():
    usual, patched = (
        yaml.safe_load((ROOT / f"deploy/kubernetes/example/{file}.yaml").read_text())["spec"]
        for file in ("engines", "cuda-ipc")
    )
    pod = patched["template"]["spec"]
    wrapper, command = pod["containers"][0]["command"][:4], pod["containers"][0]["command"][4:]
    assert (pod["hostPID"], command) == (
        True,
        usual["template"]["spec"]["containers"][0]["command"],
    )

    def visible(**env):
        show = [*wrapper, "printenv", "CUDA_VISIBLE_DEVICES"]
        return subprocess.run(show, env=env | {"PATH": os.defpath}, capture_output=True).stdout

    assert (visible(NVIDIA_VISIBLE_DEVICES="GPU-a,GPU-b"), visible()) == (b"GPU-a,GPU-b\n", b"")
