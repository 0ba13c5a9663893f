"""Which requests load a prefix that a peer has cached, and from whom. It has no clock.

A fetch that fails must cost a request less than a second. So each is short, and a longer prefix
comes in several, each of which has saved more time than it took.
"""

import itertools
import math
import random
from dataclasses import dataclass, field

from kvlink_connector.load.holders import Holder, Holders
from kvlink_connector.load.speed import Pace, StepTimes
from kvlink_connector.tally import Tally
from kvlink_connector.wire.prefixes import Fetched, Prefix
from kvlink_proto.metrics import PREFIX_TOKENS, PROMPT_TOKENS

LONGEST = 0.3  # Seconds of a link's time that may be in flight. Ranks give up after 0.75.
MOST_AT_ONCE = 16
OVERHEAD = 0.005  # Of a fetch on an idle engine. On a busy one it also takes two steps.
QUICK_MISS = 0.1  # After one such, a request still has time for a fetch from another holder.
# The first fetch over a link has as many tokens as take this long to compute.
TRIAL = 0.05
UNKNOWN_PREFILL = 0.0002  # Seconds for a token, until this engine or the holder has computed some.


@dataclass(eq=False)
class Plan:
    request_id: str
    prefix: Prefix
    holder: Holder
    start: int
    end: int
    offered: int  # The end of what the holder has.
    prefill: float  # Seconds for a token.
    seconds: float = 0.0  # Expected. 0 for a link that has not been measured.
    first: int = 0  # The anchor of its first unit, which all who wait for the same one have.
    chosen_at: float = 0.0
    followers: dict[str, None] = field(default_factory=dict)
    reports: list[Fetched] = field(default_factory=list)


@dataclass
class _Request:
    floor: float = 0  # It fetches again only if it has this many tokens cached.
    loaded: int = 0
    skipped: int = 0
    has_missed: bool = False


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    end: int  # Its blocks are right up to here.
    in_flight: int  # How many ranks may still write to them.


class Fetches:
    def __init__(self, tally: Tally) -> None:
        self.holders, self.times = Holders(), StepTimes()
        self.flying: dict[str, Plan] = {}  # By the fetch's id.
        self.plan: Plan | None = None  # For the request that vLLM is looking at.
        self._tally = tally
        self._requests: dict[str, _Request] = {}  # Until they first compute.
        self._ids = (f"kvlink-fetch-{random.getrandbits(64):x}-{n}" for n in itertools.count())

    def on_arrival(self, request_id: str) -> None:
        self._requests[request_id] = _Request()

    def may_fetch(self, request_id: str, cached: int) -> bool:
        request = self._requests.get(request_id)
        return request is not None and cached >= request.floor and bool(self.holders)

    def choose(
        self,
        request_id: str,
        prefix: Prefix,
        wanted: range,
        beyond: int,
        busy: bool,
        now: float,
        spare: int = 0,
    ) -> int | None:
        """How many of the `wanted` tokens to load, if a peer has some `beyond` that place.

        The last `spare` tokens of what a peer has are left out.
        None means that the request waits, as a follower of a fetch that has begun.
        """
        request, unit, start = self._requests[request_id], prefix.geometry.unit, wanted.start
        limit, request.skipped = wanted.stop - wanted.stop % unit, 0
        # An anchor on the prompt's last block speaks for those before it.
        reach = prefix.length - prefix.length % unit if prefix.geometry.divisible else limit
        had = self.holders.having(prefix, start, reach) if limit > beyond else {}
        ends = {h: min(end - spare, limit) for h, end in had.items() if end - spare > beyond}
        if not ends:
            return 0
        first = prefix.anchor(start + unit)
        if leader := next((plan for plan in self.flying.values() if plan.first == first), None):
            leader.followers[request_id] = None
            return None
        wait = OVERHEAD + 2 * self.times.short_step * busy + self._seconds_in_flight()
        usable = [holder for holder in ends if holder.way.is_open(now)]
        random.shuffle(usable)  # So that readers spread over equal holders.
        plans = (self._plan(request_id, prefix, holder, start, ends[holder]) for holder in usable)
        plan = max(plans, key=_gain, default=None)
        gain = _gain(plan) - (beyond - start) * plan.prefill if plan else 0
        if plan is None or gain <= wait or not self._cut(plan, beyond):
            request.skipped = max(ends.values()) - start
            return 0
        self.plan, plan.first, plan.chosen_at = plan, first, now
        return plan.end - start

    def has_room(self) -> bool:
        """For the plan. Without room it stays first in the queue, as for want of blocks."""
        assert self.plan is not None
        holder = self.plan.holder
        if any(plan.holder is holder and not plan.seconds for plan in self.flying.values()):
            return False
        fits = self._seconds_in_flight() + self.plan.seconds <= LONGEST
        return not self.flying or (fits and len(self.flying) < MOST_AT_ONCE)

    def begin(self) -> tuple[str, Plan]:
        plan, self.plan = self.plan, None
        assert plan is not None
        self.flying[fetch_id := next(self._ids)] = plan
        return fetch_id, plan

    def on_ended(self, fetch_id: str, ranks: int, now: float) -> Outcome:
        plan = self.flying.pop(fetch_id)
        reports = plan.reports
        end = max(plan.start, min(report.end for report in reports) if len(reports) == ranks else 0)
        worst = min(reports, key=lambda r: (r.end, r.evicted), default=Fetched(fetch_id, end))
        seconds = max((report.seconds for report in reports), default=0)
        self._learn(plan, end, seconds, worst.evicted, now)
        self._tally.count(PREFIX_TOKENS, "loaded", amount=end - plan.start)
        if end < plan.end:
            self._tally.count(PREFIX_TOKENS, "failed", amount=plan.end - end)
            cause = worst.error or "a rank did not say how it had ended"
            self._tally.blame("unfetched", plan.request_id, worst.holder_id, cause)
        if request := self._requests.get(plan.request_id):
            request.loaded += end - plan.start
            retries = worst.evicted and now - plan.chosen_at < QUICK_MISS and not request.has_missed
            request.floor = end if end == plan.end or retries else math.inf
            request.has_missed |= end < plan.end
        if end < plan.end and not worst.evicted:  # They have lost enough time.
            for follower in filter(None, map(self._requests.get, plan.followers)):
                follower.floor = math.inf
        return Outcome(plan, end, sum(report.in_flight for report in reports))

    def on_computing(self, request_id: str, cached: int, prompt: int) -> None:
        if (request := self._requests.pop(request_id, None)) is None:
            return
        cached = min(cached, prompt)
        loaded = min(request.loaded, cached)
        sources = {"cache": cached - loaded, "peer": loaded, "computed": prompt - cached}
        for source, tokens in sources.items():
            self._tally.count(PROMPT_TOKENS, source, amount=tokens)
        if request.skipped:
            self._tally.count(PREFIX_TOKENS, "skipped", amount=request.skipped)

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def _seconds_in_flight(self) -> float:
        return sum(plan.seconds for plan in self.flying.values())

    def _plan(self, request_id: str, prefix: Prefix, holder: Holder, start: int, end: int) -> Plan:
        prefill = self.times.prefill.seconds_per_token or holder.seconds_per_token
        plan = Plan(request_id, prefix, holder, start, end, end, prefill or UNKNOWN_PREFILL)
        if holder.way.pace.seconds_per_token >= plan.prefill:  # It has had its rest.
            holder.way.pace = Pace()
        return plan

    def _cut(self, plan: Plan, beyond: int) -> bool:
        """Shortens it to what the link carries in time. Returns whether anything is left."""
        geometry, pace = plan.prefix.geometry, plan.holder.way.pace.seconds_per_token
        if pace or geometry.divisible:
            most = max(geometry.unit, int(LONGEST / pace if pace else TRIAL / plan.prefill))
            limit = min(plan.end, plan.start + most - most % geometry.unit)
            ends = plan.holder.ends(geometry, plan.prefix.anchor, plan.start, limit)
            plan.end = limit if geometry.divisible else next(ends, plan.start)
        plan.seconds = pace * (plan.end - plan.start)
        return plan.end > (plan.start if geometry.divisible else beyond)

    def _learn(self, plan: Plan, end: int, seconds: float, evicted: bool, now: float) -> None:
        way = plan.holder.way
        if evicted:  # Its summary is out of date, or the next request would try the same.
            prefix, unit = plan.prefix, plan.prefix.geometry.unit
            lost = range(end + unit, prefix.length + 1, unit)
            plan.holder.anchors.difference_update(map(prefix.anchor, lost))
        elif end < plan.end:
            way.on_bad(now)
            way.pace = Pace()
            if seconds >= LONGEST:  # It was late. A READ that breaks at once measures nothing.
                way.pace.add(plan.end - plan.start, seconds)
        else:
            way.pace.add(end - plan.start, seconds)
            if way.pace.seconds_per_token >= plan.prefill:
                way.on_bad(now, lost=seconds - (end - plan.start) * plan.prefill)
            else:
                way.on_good()


def _gain(plan: Plan) -> float:
    return (plan.offered - plan.start) * (plan.prefill - plan.holder.way.pace.seconds_per_token)
