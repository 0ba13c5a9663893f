import json
import sys
import urllib.request

import psutil

from rig.connector_config import PREFILL
from rig.forking_vllm import ForkedVllm
from rig.processes import BIN, Process, free_port, http, scrape, vllm_environment
from rig.waiting import wait_for

START_TIMEOUT = 400


def _chunks(response):
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


class Endpoint:
    """A process that serves the OpenAI API."""

    def __init__(self, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def wait_healthy(self, **polling):
        wait_for(self._healthy, f"{self.url} to be healthy", START_TIMEOUT, **polling)
        return self

    def post(self, path, headers=None, timeout=120, **body):
        """Returns the answer, or a stream's list of chunks."""
        with self._open(path, body, headers, timeout) as response:
            return list(_chunks(response)) if body.get("stream") else json.load(response)

    def stream(self, prompt, max_tokens):
        """Yields each chunk as it comes."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        with self._open("completions", body) as response:
            yield from _chunks(response)

    def status(self, path):
        try:
            return http.open(f"{self.url}{path}", timeout=30).status
        except OSError as error:
            return getattr(error, "code", None)

    def _open(self, path, body, headers=None, timeout=120):
        request = urllib.request.Request(
            f"{self.url}/v1/{path}",
            json.dumps({"model": "tiny", "temperature": 0} | body).encode(),
            {"Content-Type": "application/json"} | (headers or {}),
        )
        return http.open(request, timeout=timeout)

    def _healthy(self):
        self.process.check_running()
        try:
            with http.open(f"{self.url}/health", timeout=5):
                return True
        except OSError:
            return False


class Server(Endpoint):
    """`vllm serve`. Unless it is `plain`, it starts sooner, by forking_vllm.py."""

    FLAGS = (
        *("--served-model-name", "tiny", "--enforce-eager", "--dtype", "bfloat16"),
        *("--kv-cache-memory-bytes", 64 << 20),
    )

    def __init__(
        self,
        folder,
        name,
        model,
        transfer=None,
        env=None,
        python=None,
        flags=(),
        plain=False,
        port=None,
    ):
        super().__init__(port)
        command = [
            *("serve", model, "--host", "127.0.0.1", "--port", self.port),
            *self.FLAGS,
            *flags,
            *(("--kv-transfer-config", json.dumps(transfer)) if transfer else ()),
        ]
        log, env = folder / f"{name}.log", vllm_environment(**env or {})
        if plain:
            self.process = Process([python or sys.executable, BIN / "vllm", *command], log, env)
        elif python:
            self.process = Process([python, "-m", "rig.forking_vllm", *command], log, env)
        else:
            self.process = ForkedVllm(command, log, env)

    def complete(self, prompt, params=None, max_tokens=12, **options):
        return self.post(
            "completions",
            prompt=prompt,
            max_tokens=max_tokens,
            ignore_eos=True,
            return_token_ids=True,
            kv_transfer_params=params,
            **options,
        )

    def tokens(self, prompt, params=None):
        return self.complete(prompt, params)["choices"][0]["token_ids"]

    def prefill(self, prompt, **options):
        return self.complete(prompt, PREFILL, max_tokens=1, **options)["kv_transfer_params"]

    def metric(self, name, **labels):
        return scrape(f"{self.url}/metrics", name, **labels)

    def loaded_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def processes(self):
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]
