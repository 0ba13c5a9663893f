"""Calls a rank's connector through model runner V2's own driver, in that runner's order.

The runner launches the forward pass, and only then starts the loads. From vLLM 0.35 it also polls
for their results while the device computes. For hosts only.
"""

import copy
import inspect
import pickle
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
        self._launched = list(kernels)
        driver.finish_forward()
        take_results = driver.transfer_results_taker() if POLLS else None
        results = driver.post_forward(scheduled.finished_req_ids)
        output = copy.copy(ModelRunnerOutput.with_kv_conn_output_only(results))
        if POLLS and driver.next_poll_time() is not None:
            driver.poll()
        self.synchronize()
        if take_results:
            take_results(output)
        return output
