"""Calls a rank's connector through model runner V2's own driver, in that runner's order.

The runner launches the forward pass, and only then starts the loads. From vLLM 0.35 it also polls
for their results while the device computes. The device is as late as it may be: a step's kernels
run only when its output is awaited, which under async scheduling is after the next step's launch.

For hosts only.
"""

import copy
import inspect
import pickle
import time
from collections import deque
from unittest.mock import patch

from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

POLLS = hasattr(ActiveKVConnector, "poll")


def across_processes(message):
    return pickle.loads(pickle.dumps(message))


def sent(scheduler_output):
    copied = copy.copy(scheduler_output)
    copied.kv_connector_metadata = across_processes(copied.kv_connector_metadata)
    return copied


def _for_the_scheduler(output):
    return across_processes(output.kv_connector_output or KVConnectorOutput())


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
        self._launched = deque()  # Kernels, in the stream's order.
        self._free_at = 0.0  # When the device will have run them.
        self.device_seconds = 0.0  # How long a forward pass takes, with the GIL free.
        self.token_seconds = 0.0  # And how much longer for each of its tokens.

    def step(self, scheduled, kernels):
        """`kernels` are the forward pass. Returns a call that awaits the connector's output."""
        driver = self.driver
        if hasattr(driver, "handle_preemptions"):  # Before 0.36 `pre_forward` does this.
            driver.handle_preemptions(scheduled)
        if kernels:
            return self._forward(scheduled, kernels)
        output = _for_the_scheduler(driver.no_forward(scheduled))
        return lambda: output

    def synchronize(self, last=None):
        """Runs the launched kernels: all of them, or up to that one."""
        while last in self._launched if last else self._launched:
            self._launched.popleft()()

    def _forward(self, scheduled, kernels):
        driver = self.driver
        driver.pre_forward(scheduled)
        self._launched += kernels
        seconds = self.device_seconds + self.token_seconds * scheduled.total_num_scheduled_tokens
        self._free_at = computed_at = max(self._free_at, time.monotonic()) + seconds
        driver.finish_forward()
        take_results = driver.transfer_results_taker() if POLLS else None
        results = driver.post_forward(scheduled.finished_req_ids)
        output = copy.copy(ModelRunnerOutput.with_kv_conn_output_only(results))

        def await_output():
            self._poll_until(computed_at)
            self.synchronize(kernels[-1])
            if take_results:
                take_results(output)
            return _for_the_scheduler(output)

        return await_output

    def _poll_until(self, end):
        """As the loop of a worker's process does, and at least once."""
        while POLLS and self.driver.next_poll_time() is not None:
            self.driver.poll()
            if (due := self.driver.next_poll_time()) is None or due >= end:
                break
            time.sleep(max(0, due - time.monotonic()))
        if (left := end - time.monotonic()) > 0:
            time.sleep(left)
