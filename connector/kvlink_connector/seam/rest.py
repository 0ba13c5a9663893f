"""Lets an engine rest that has nothing to do but hold leases.

vLLM would run an empty step every millisecond, through every rank and the API, to learn when they
have been read. Such an engine has no use for the blocks until a request comes, which wakes it.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from kvlink_connector.seam import hooks

LONGEST_REST = 0.1  # So a lease that has ended may be freed this much later.


class Rest:
    def __init__(self, core: Any, scheduler: Any, leases: Callable[[], int]) -> None:
        """`leases` counts those that are held, or gives 0 if the connector needs a step."""
        self._core, self._scheduler, self._leases = core, scheduler, leases
        self._steps_owed = 0
        if hasattr(core, "input_queue"):  # A core in its caller's process has no loop.
            hooks.wrap(core, "_process_input_queue", self._between_steps)

    def _between_steps(self, take_inputs: hooks.Method) -> None:
        inputs = self._core.input_queue
        if not self._steps_owed:
            take_inputs()
            if not self._only_holds():
                return
            with inputs.not_empty:
                if not inputs.queue:
                    inputs.not_empty.wait(LONGEST_REST)
            # A step's result is taken up only when the queue of steps is full.
            self._steps_owed = self._core.batch_queue_size
        self._steps_owed -= 1
        # Any other input waits for those steps: a reset of the cache needs the blocks free.
        if inputs.queue and inputs.queue[0][0] == EngineCoreRequestType.ADD:
            self._steps_owed = 0
            take_inputs()

    def _only_holds(self) -> bool:
        scheduler = self._scheduler
        # Data-parallel engines may have to step together.
        if scheduler.finished_req_ids or scheduler.parallel_config.data_parallel_size > 1:
            return False
        if not 0 < len(scheduler.requests) == self._leases():
            return False
        connectors = filter(None, (scheduler.connector, scheduler.ec_connector))
        return not any(connector.has_pending_push_work() for connector in connectors)
