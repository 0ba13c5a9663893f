"""Starts `vllm serve` sooner, by forking it from a process that has imported vLLM.

vLLM then forks its own processes too, as it does on a GPU. On a CPU it would spawn them, to pin
threads to cores, which tests do not do. Run as a module, this does only that second part.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from unittest.mock import patch

from rig.namespace import enter
from rig.processes import BUILT_VLLM, Process, vllm_environment

# Not UCX: vLLM forks again with threads running, and a child then hangs on a lock of UCX's.
PRELOAD = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.worker.cpu_worker",
    f"vllm.model_executor.models.{'transformers' if BUILT_VLLM else 'llama'}",
    "rig.frozen",
]


@functools.cache
def context():
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(PRELOAD)
    with patch.dict(os.environ, vllm_environment(), clear=True):
        multiprocessing.forkserver.ensure_running()
    return forking


class _Child:
    """As much of Popen as Process uses."""

    def __init__(self, *arguments):
        self._process = context().Process(target=_become_vllm, args=arguments)
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate
        self.returncode = None

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("vllm", timeout)
        return self.returncode


class ForkedVllm(Process):
    def __init__(self, arguments, log_path, env):
        self.log_path = log_path
        log_path.touch()
        self.popen = _Child([str(part) for part in arguments], log_path, env)
        self.pid = self.popen.pid

    def kill(self):
        self.popen.terminate()  # It may not lead a process group yet.
        super().kill()


def _become_vllm(arguments, log_path, env):
    os.setsid()
    os.chdir(log_path.parent)
    os.environ.update(env)
    if BUILT_VLLM:  # multiprocessing has replaced the path with the test's.
        sys.path.insert(0, BUILT_VLLM)
    if other_kvlink := env.get("RIG_KVLINK"):
        sys.path.insert(0, other_kvlink)
    if network := env.get("RIG_NETWORK"):
        enter(f"/run/netns/{network}")
    with log_path.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.argv = ["vllm", *arguments]
    _run_vllm()


def _run_vllm():
    fork = multiprocessing.get_context("fork")
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.get_context = lambda method=None: fork

    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    # vLLM first looks at each kind of model in a new interpreter, to keep CUDA out of this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    if BUILT_VLLM:
        _sample_greedily_in_torch()
    main()


def _sample_greedily_in_torch():
    """Triton's interpreter takes most of a second a token to find the largest logit."""
    import vllm.v1.worker.cpu_worker  # noqa: F401  # It patches what the sampler imports.
    from vllm.v1.worker.gpu.sample import sampler

    interpreted = sampler.gumbel_sample

    def sample(logits, requests, temperature, *arguments, **options):
        if temperature[requests].any():
            return interpreted(logits, requests, temperature, *arguments, **options)
        return logits.argmax(-1)

    sampler.gumbel_sample = sample


if __name__ == "__main__":
    _run_vllm()
