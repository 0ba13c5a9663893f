"""How long a suspect has to refute: less with each independent confirmation, as in Lifeguard."""

import math
from dataclasses import dataclass, field

LONGEST = 4.0
SHORTEST = 0.8
CONFIRMATIONS = 2


def timeout(confirmations: int, possible: int) -> float:
    if confirmations >= possible:
        return SHORTEST
    return LONGEST - (LONGEST - SHORTEST) * math.log(confirmations + 1) / math.log(possible + 1)


@dataclass
class Suspicion:
    started: float
    possible_confirmations: int
    accusers: set[str] = field(default_factory=set)

    def confirm(self, accuser: str) -> bool:
        """Returns whether this accuser is news that is worth passing on."""
        if not accuser or accuser in self.accusers or len(self.accusers) > CONFIRMATIONS:
            return False
        self.accusers.add(accuser)
        return True

    @property
    def deadline(self) -> float:
        if not self.accusers:
            return self.started + LONGEST
        return self.started + timeout(len(self.accusers) - 1, self.possible_confirmations)
