"""What a feed needs of the adapter for one kind of router."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from kvlink_sidecar.feeds.serving.terms import Health, Verdict


class RouterError(Exception):
    """The router could not be told. The next turn tries again."""


@dataclass(frozen=True)
class Turn:
    verdicts: Mapping[str, Verdict]  # By address, as is the next.
    health: Mapping[str, Health]
    scope: str  # The feed's model and pool.
    outdated: bool  # The feed's sidecar is away, so another feed may know better.

    @property
    def offered(self) -> dict[str, Verdict]:
        return {address: v for address, v in self.verdicts.items() if not v.exclusion}


class Router(ABC):
    name: str
    knows_groups = False
    forgets = False  # It drops the engines of which it is not told again and again.
    schemes: tuple[str, ...] = ("http", "https")
    health_paths: tuple[str, ...] = ("/health",)
    unusable_roles: Mapping[str, str] | None = None  # With the reasons.

    def strays(self) -> Mapping[str, str]:
        """By address, the scheme of each further API whose health it must know."""
        return {}

    @abstractmethod
    async def tell(self, turn: Turn) -> None:
        """Raises RouterError."""

    @abstractmethod
    def may_use(self, address: str) -> bool:
        """Whether the router may still pick this API for a new request."""
