"""A weightless replica with the cache of `versus`, which times its own requests. For hosts only."""

import time

from rig import model, weightless
from rig.idle_connector import GreetingConnector
from versus import geometry, timed

BLOCKS = 2048


class Inert(GreetingConnector):
    """It stands for no connector, which a weightless engine cannot have."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False


class Engine(weightless.Engine):
    Rank = timed.Rank

    def __init__(self, model_dir, transfer):
        super().__init__(
            model_dir,
            transfer,
            block_size=geometry.BLOCK_TOKENS,
            num_gpu_blocks_override=BLOCKS,
            max_model_len=BLOCKS * geometry.BLOCK_TOKENS // 2 + 1,
            max_num_batched_tokens=geometry.MAX_TOKENS,
        )
        for values in self.core.model_executor.ranks[0].values:
            values[:] = 0  # Page faults now, and not in a request.

    def answer(self, seed, tokens):
        """The time to its first token, and how many tokens it computed."""
        prompt, started = model.prompt(seed, tokens), time.monotonic()
        self.submit(request_id := f"request-{len(self.results)}", prompt, None)
        while not (result := self.result(request_id)):
            if not self.step() and not self.result(request_id):
                time.sleep(timed.IDLE_SLEEP)
        assert (result["finish"], result["wrong_bytes"]) == ("length", 0), result
        return result["finished_at"] - started, result["computed_tokens"]
