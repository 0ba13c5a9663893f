"""A weightless engine that says what it is told to, and has drafts.

Like a real worker it keeps its own list of each request's tokens, which can be a step ahead of the
scheduler's, and it writes KV for wrong drafts too. The drafter's own layers are left out.

For hosts only.
"""

from dataclasses import dataclass, field

import numpy as np
from vllm.v1.outputs import DraftTokenIds

from rig import weightless
from rig.turns import STOP
from rig.weightless import FILLER, WithTokens

WRONG_DRAFT = 999


@dataclass
class Script:
    answer: list[int]
    right_drafts: int  # In each step. The rest are rejected.
    said: list[int] = field(default_factory=list)
    accepted: int = 0  # Of the last step's drafts.

    def upcoming(self, count):
        return [*self.answer[len(self.said) :], *[FILLER] * count][:count]

    def drafts(self, count):
        return [*self.upcoming(self.right_drafts), *[WRONG_DRAFT] * count][:count]

    def say(self, drafts):
        self.accepted = min(self.right_drafts, drafts)
        tokens = self.upcoming(self.accepted + 1)
        self.said += tokens
        return tokens


class Executor(weightless.InProcessExecutor):
    def plan(self, scheduler_output):
        work, sampled, self.drafting = [], [], []
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request = self.engine.core.scheduler.requests[request_id]
            script, result = self.engine.scripts[request_id], self.engine.results[request_id]
            drafts = len(scheduler_output.scheduled_spec_decode_tokens.get(request_id, ()))
            known = [*request.prompt_token_ids, *script.said]
            # The scheduler's count takes every draft in flight to be right.
            cached = len(known) - 1 if script.said else request.num_computed_tokens - count
            tokens = WithTokens(request, known + script.drafts(drafts))
            inputs = self.engine.Rank.inputs(tokens, cached + count)
            work.append((inputs, cached, self.blocks_of(request_id, drafts), result))
            result["computed_tokens"] += count - drafts
            result["drafts"] += drafts
            sampled.append(script.say(drafts) if cached + count >= len(known) else [])
            if script.said:
                self.drafting.append(request_id)
        return work, sampled

    def blocks_of(self, request_id, drafts):
        (blocks,) = self.engine.core.scheduler.kv_cache_manager.get_block_ids(request_id)
        return np.array(blocks)

    def take_draft_token_ids(self):
        count = self.vllm_config.speculative_config.num_speculative_tokens
        drafts = [self.engine.scripts[request_id].drafts(count) for request_id in self.drafting]
        return DraftTokenIds(self.drafting, drafts)


class Engine(weightless.Engine):
    Executor = Executor

    def __init__(self, *arguments, **options):
        self.scripts = {}
        super().__init__(*arguments, **options)

    def submit(self, request_id, prompt, params, answer=(), right_drafts=0, **options):
        self.scripts[request_id] = Script(list(answer), right_drafts)
        super().submit(request_id, prompt, params, **options)
        self.results[request_id]["drafts"] = 0

    def admit(self, request, wave):
        request.sampling_params.update_from_generation_config({}, eos_token_id=STOP)
        super().admit(request, wave)
