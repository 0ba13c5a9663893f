"""How long this engine takes to compute a token, and a link to carry one. It has no clock."""

LONG_PREFILL = 64  # Tokens in a step, beyond one for each request.
STEPS_REMEMBERED = 16
FIRST_REST, LONGEST_REST = 1.0, 60.0
REST_FOR_LOSS = 100  # So the trials of a slow link take a hundredth of the time.


class Pace:
    """Seconds for a token, lately. Large samples count most, as small ones measure overheads."""

    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0

    @property
    def seconds_per_token(self) -> float:
        """0 while it is unknown."""
        return self._tokens and self._seconds / self._tokens

    def add(self, tokens: int, seconds: float) -> None:
        kept = 1 - 1 / STEPS_REMEMBERED
        self._tokens, self._seconds = kept * self._tokens + tokens, kept * self._seconds + seconds


class StepTimes:
    def __init__(self) -> None:
        self.prefill, self._short_steps = Pace(), Pace()

    @property
    def short_step(self) -> float:
        return self._short_steps.seconds_per_token

    def on_step(self, tokens: int, requests: int, seconds: float) -> None:
        if tokens - requests >= LONG_PREFILL:
            self.prefill.add(tokens, max(seconds - self.short_step, seconds / 4))
        elif tokens:
            self._short_steps.add(1, seconds)


class Way:
    """The link to one holder. Only fetches measure it, so one that seems slow is tried again."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._rest = self._rests_until = 0.0

    def is_open(self, now: float) -> bool:
        return now >= self._rests_until

    def on_good(self) -> None:
        self._rest = 0.0

    def on_bad(self, now: float, lost: float = 0.0) -> None:
        """`lost` is how much longer a fetch has taken than computing would."""
        if self.is_open(now):
            self._rest = min(max(FIRST_REST, 2 * self._rest, REST_FOR_LOSS * lost), LONGEST_REST)
            self._rests_until = now + self._rest
