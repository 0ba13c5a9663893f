"""Calls a rank's connector through model runner V2's own driver, in that runner's order.

The runner launches the forward pass, and only then starts the loads. From vLLM 0.35 it also polls
for their results while the device computes. For hosts only.
"""

import copy
import inspect
import pickle
import time
from unittest.mock import patch

from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

POLLS = hasattr(ActiveKVConnector, "poll")


def across_processes(message):
    return pickle.loads(pickle.dumps(message))


class Runner:
    def __init__(self, connector, vllm_config, kv_cache_config, caches):
        """The driver registers the caches with the connector."""
        known = {
            "vllm_config": vllm_config,
            "kv_cache_config": kv_cache_config,
            "kv_caches_dict": caches,
            "output_copy_stream": None,
        }
        wanted = inspect.signature(ActiveKVConnector).parameters
        with patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", connector):
            self.driver = ActiveKVConnector(**{name: known[name] for name in wanted})
        self._launched = []
        self.device_seconds = 0.0  # How long a forward pass takes, with the GIL free.

    def step(self, scheduler_output, kernels):
        """`kernels` are the forward pass: calls that the device has yet to run."""
        driver, scheduled = self.driver, copy.copy(scheduler_output)
        scheduled.kv_connector_metadata = across_processes(scheduled.kv_connector_metadata)
        if hasattr(driver, "handle_preemptions"):  # Before 0.36 `pre_forward` does this.
            driver.handle_preemptions(scheduled)
        output = self._forward(scheduled, kernels) if kernels else driver.no_forward(scheduled)
        return across_processes(output.kv_connector_output or KVConnectorOutput())

    def synchronize(self):
        while self._launched:
            self._launched.pop(0)()

    def _forward(self, scheduled, kernels):
        driver = self.driver
        driver.pre_forward(scheduled)
        self._launched, computed_at = list(kernels), time.monotonic() + self.device_seconds
        driver.finish_forward()
        take_results = driver.transfer_results_taker() if POLLS else None
        results = driver.post_forward(scheduled.finished_req_ids)
        output = copy.copy(ModelRunnerOutput.with_kv_conn_output_only(results))
        self._poll_until(computed_at)
        self.synchronize()
        if take_results:
            take_results(output)
        return output

    def _poll_until(self, end):
        """As the loop of a worker's process does, and at least once."""
        while POLLS and self.driver.next_poll_time() is not None:
            self.driver.poll()
            if (due := self.driver.next_poll_time()) is None or due >= end:
                break
            time.sleep(max(0, due - time.monotonic()))
        if (left := end - time.monotonic()) > 0:
            time.sleep(left)
