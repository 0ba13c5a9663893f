"""A weightless engine with the queue of inputs that a core in its own process has."""

import queue
import threading
from unittest.mock import patch

from kvlink_connector.prefill import sequences
from kvlink_connector.seam import rest
from rig import weightless


class Core(weightless.Core):
    def __init__(self, *arguments):
        self.input_queue, self.taken = queue.Queue(), []
        super().__init__(*arguments)

    def _process_input_queue(self):
        while not self.input_queue.empty():
            self.taken.append(self.input_queue.get())


class Engine(weightless.Engine):
    Core = Core

    def next_rest(self, queued_steps=1, engines=1):
        """How long it would wait before its next step."""
        with (
            patch.object(self.core.input_queue.not_empty, "wait") as wait,
            patch.object(self.core, "batch_queue_size", queued_steps),
            patch.object(self.core.scheduler.parallel_config, "data_parallel_size", engines),
        ):
            self.core._process_input_queue()
        return sum(call.args[0] for call in wait.call_args_list)

    def rest_until(self, news):
        """Sends it during a rest of an hour. Returns the inputs that precede the next step."""
        inputs, sender = self.core.input_queue, threading.Thread(target=self._send, args=[news])
        wait = inputs.not_empty.wait
        with (
            patch.object(rest, "LONGEST_DELAY", 3600),
            patch.object(inputs.not_empty, "wait", lambda most: (sender.start(), wait(most))),
        ):
            self.core._process_input_queue()
        return self.core.taken

    def await_more_prompts(self):
        """No list ends from now on."""
        sequences.LIST_GAP = 3600

    def _send(self, news):
        self.core.input_queue.put_nowait(news)
