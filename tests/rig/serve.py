import json
import urllib.request

import psutil

from rig.connector_config import PREFILL
from rig.processes import BIN, Process, free_port, http, scrape, vllm_environment
from rig.waiting import wait_for

START_TIMEOUT = 400


class Server:
    """A plain `vllm serve` on the CPU build."""

    def __init__(self, folder, name, model, transfer=None, env=None, python=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [
            *((python,) if python else ()),
            *(BIN / "vllm", "serve", model, "--host", "127.0.0.1", "--port", port),
            *("--served-model-name", "tiny", "--enforce-eager", "--dtype", "bfloat16"),
            *("--kv-cache-memory-bytes", 64 << 20),
            *(("--kv-transfer-config", json.dumps(transfer)) if transfer else ()),
        ]
        self.process = Process(command, folder / f"{name}.log", vllm_environment(**env or {}))

    def wait_healthy(self):
        wait_for(self._healthy, "vllm serve to be healthy", START_TIMEOUT)
        return self

    def complete(self, prompt, params=None, max_tokens=12, **options):
        body = {
            "model": "tiny",
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "kv_transfer_params": params,
            **options,
        }
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with http.open(request, timeout=120) as response:
            return json.load(response)

    def tokens(self, prompt, params=None):
        return self.complete(prompt, params)["choices"][0]["token_ids"]

    def prefill(self, prompt):
        return self.complete(prompt, PREFILL, max_tokens=1)["kv_transfer_params"]

    def metric(self, name, **labels):
        return scrape(f"{self.url}/metrics", name, **labels)

    def loaded_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def processes(self):
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def _healthy(self):
        self.process.check_running()
        try:
            with http.open(f"{self.url}/health", timeout=5):
                return True
        except OSError:
            return False
