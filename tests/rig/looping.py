"""A weightless engine with the queue of inputs that a core in its own process has."""

import queue
import threading
from unittest.mock import patch

from vllm.v1.engine import EngineCoreRequestType

from kvlink_connector.hold import sequences
from kvlink_connector.seam import rest
from rig import weightless


class Core(weightless.Core):
    def __init__(self, *arguments):
        self.input_queue = queue.Queue()
        super().__init__(*arguments)

    def _process_input_queue(self):
        while not self.input_queue.empty():
            self.input_queue.get()


class Engine(weightless.Engine):
    Core = Core

    def next_rest(self, engines=1):
        """How long it would wait before its next step."""
        with (
            patch.object(self.core.input_queue.not_empty, "wait") as wait,
            patch.object(self.core.scheduler.parallel_config, "data_parallel_size", engines),
        ):
            self.core._process_input_queue()
        return sum(call.args[0] for call in wait.call_args_list)

    def steps_until_taken(self, kind):
        """Sends an input of that kind during a rest of an hour."""
        inputs, news = self.core.input_queue, (EngineCoreRequestType[kind], None)
        wait, senders = inputs.not_empty.wait, [threading.Thread(target=inputs.put, args=[news])]

        def send_in_first(seconds):
            if senders:
                senders.pop().start()
                wait(seconds)

        with (
            patch.object(rest, "LONGEST_REST", 3600),
            patch.object(inputs.not_empty, "wait", send_in_first),
        ):
            for steps in range(10):
                self.core._process_input_queue()
                if inputs.empty():
                    return steps
                self.step()
        raise AssertionError(f"the input of kind {kind} was not taken")

    def await_more_prompts(self):
        """No list ends from now on."""
        sequences.LIST_GAP = 3600
