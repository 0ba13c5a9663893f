"""Whether this node's engines are getting on with their work. Sans-IO.

vLLM's /health answers as long as the API's process does, also when the engine behind it hangs.
"""

from collections import Counter, defaultdict, deque

from kvlink_proto.v1.engine_pb2 import Activity

# Counted in beats and not in seconds, so that a sidecar that was frozen accuses nobody.
MISSED_BEATS = 3
LONGEST_STEP = 30.0  # A long prompt's prefill can take many seconds.
HUNG_AFTER = 60.0  # Decoders then stop waiting, and `kvlink doctor` says to restart the engine.
# The time that a request may spend between two engines, or in an API's process.
IN_TRANSIT = 1.0


class Pulses:
    """By session. Schedulers answer with their activity, and workers only answer."""

    def __init__(self) -> None:
        self._unanswered: Counter[str] = Counter()
        self._answers: dict[str, deque[tuple[float, Activity]]] = defaultdict(deque)

    def on_asked(self, session: str) -> None:
        self._unanswered[session] += 1

    def on_heard(self, session: str) -> None:
        del self._unanswered[session]

    def is_silent(self, session: str) -> bool:
        return self._unanswered[session] > MISSED_BEATS

    def on_answer(self, session: str, activity: Activity, now: float) -> None:
        del self._unanswered[session]
        answers = self._answers[session]
        answers.append((now, activity))
        while len(answers) > 1 and answers[1][0] <= now - IN_TRANSIT:
            answers.popleft()

    def on_exit(self, session: str) -> None:
        del self._unanswered[session]
        self._answers.pop(session, None)

    def fault(self, session: str, longest_step: float = LONGEST_STEP) -> str:
        if self.is_silent(session):
            return "its scheduler does not answer"
        if (answers := self._answers.get(session)) and answers[-1][1].still_seconds > longest_step:
            return f"it has requests, and has not stepped for {longest_step:g} s"
        return ""

    def hangs(self, session: str, now: float) -> bool:
        activity = self.activity(session, now)
        return activity is not None and activity.still_seconds > HUNG_AFTER

    def activity(self, session: str, now: float) -> Activity | None:
        """The latest answer. A prefill that has just ended counts until it reaches its decoder."""
        if not (answers := self._answers.get(session)):
            return None
        if self.is_silent(session):  # Nothing is known, until it must be a hang.
            silence = now - answers[-1][0]
            return Activity(still_seconds=silence) if silence > HUNG_AFTER else None
        then, earlier = answers[0]
        activity = Activity()
        activity.MergeFrom(answers[-1][1])
        # vLLM takes in new requests only between steps, so some may be as old as this step.
        oldest = max(earlier.oldest_prefill_seconds, earlier.still_seconds)
        activity.oldest_prefill_seconds = oldest + now - then
        return activity
