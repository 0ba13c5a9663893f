"""The tests' handles on weightless engines and on the processes that host them."""

import contextlib
import itertools
import json
import os
import signal
import sys
from multiprocessing.connection import Client

from rig import calls, model, releases
from rig.connector_config import PREFILL
from rig.processes import Process, vllm_environment
from rig.waiting import wait_for

CPU_BUILD = "cpu-build"
# The Makefile installs these. The contract tests run on each, and real engines on the CPU build.
OFFICIAL = [releases.CANDIDATE] if releases.CANDIDATE else releases.tested()
RELEASES = [CPU_BUILD, OFFICIAL[-1]]
# For the tests of modes and of replaced weights. Each further release costs a minute or two.
EVERY_RELEASE = OFFICIAL if os.environ.get("SOAK_ALL") else OFFICIAL[-1:]
BYTES_A_TOKEN = model.LAYERS * model.KV_HEADS * model.HEAD_SIZE * 2 * 2

_request_numbers = itertools.count()


class HostError(Exception):
    """What a call raised in the host, as its traceback."""


class ForkServer:
    def __init__(self, folder, release, model_dir, first_on_path=None):
        self.release, self.model_dir = release, model_dir
        self.address = str(folder / "fork.sock")
        env = vllm_environment()
        if first_on_path:
            env["PYTHONPATH"] = f"{first_on_path}{os.pathsep}{env['PYTHONPATH']}"
        if release != CPU_BUILD:
            overlay = os.path.join(sys.prefix, "releases", release)
            assert os.path.isdir(overlay), f"vLLM {release} is not installed: run `make releases`"
            env["PYTHONPATH"] += os.pathsep + overlay
        command = [sys.executable, "-m", "rig.host", self.address, model_dir]
        self.process = Process(command, folder / "hosts.log", env)
        wait_for(self._listening, f"vLLM {release} to be imported", 400)

    def _listening(self):
        self.process.check_running()
        return os.path.exists(self.address)


class Host:
    def __init__(self, server):
        self._server = server
        self._connection = Client(server.address)
        self.pid = self._connection.recv()

    def begin(self, function, *arguments, **options):
        self._connection.send((function, arguments, options))

    def answered(self):
        return self._connection.poll()

    def finish(self):
        try:
            succeeded, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"the host died:\n{self._server.process.log[-6000:]}") from None
        if not succeeded:
            raise HostError(value)
        return value

    def call(self, function, *arguments, **options):
        self.begin(function, *arguments, **options)
        return self.finish()

    def signal(self, signum):
        os.kill(self.pid, signum)

    def kill(self):
        if not self._connection.closed:
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self._connection.close()


class Engine:
    """Methods that are not defined here run on rig.weightless.Engine, in the host."""

    def __init__(self, host, name, faults=None):
        self.host, self.name, self.faults = host, name, faults

    def __getattr__(self, method):
        return lambda *args, **options: self.host.call(
            calls.on_engine, self.name, method, *args, **options
        )

    def begin(self, method, *args):
        """`host.finish` returns the answer."""
        self.host.begin(calls.on_engine, self.name, method, *args)

    def send(self, prompt, params, request_id=None, **options):
        request_id = request_id or f"request-{next(_request_numbers)}"
        self.submit(request_id, prompt, params, **options)
        return request_id

    def wait(self, request_id):
        return wait_for(lambda: self.result(request_id), f"{self.name} to finish {request_id}")

    def run(self, prompt, params, **options):
        return self.wait(self.send(prompt, params, **options))

    def prefill(self, prompt, **options):
        return json.loads(json.dumps(self.run(prompt, PREFILL, **options)["params"]))

    def stop(self):
        self.host.call(calls.stop_engine, self.name)


def assert_loaded(result, prompt):
    """All of the prompt came over NIXL, and every byte of it is right.

    vLLM computes the last token again, to sample from it.
    """
    assert (result["finish"], result["computed_tokens"], result["wrong_bytes"]) == ("length", 1, 0)
    assert result["compared_bytes"] >= (len(prompt) - 1) * BYTES_A_TOKEN


def load(prefiller, decoder, seed):
    """One request across the pair, which must load its KV. Returns its params."""
    params = prefiller.prefill(tokens := model.prompt(seed))
    assert_loaded(decoder.run(tokens, params), tokens)
    return params


def assert_computed(result, prompt):
    assert result["finish"] == "length"
    assert (result["computed_tokens"], result["wrong_bytes"]) == (len(prompt), 0)


def assert_failed_load(result, prompt, policy):
    if policy == "recompute":
        assert_computed(result, prompt)
    else:
        assert (result["finish"], result["computed_tokens"]) == ("error", 0)
