"""Whose weights one worker has, through every change that it is told of. Sans-IO."""

from collections.abc import Iterable
from functools import cached_property

from kvlink_connector.identity.fingerprint import Digests, fingerprint, short_text
from kvlink_connector.settings import MAX_ID_LENGTH
from kvlink_proto.pairing import UNKNOWN_WEIGHTS

NO_VERSION = "default"  # vLLM's weight version, until somebody sets one.


class Weights:
    def __init__(self, name: str, digests: Digests, given_id: str = "") -> None:
        """With no digests there were no files to sample, and `name` stands in."""
        self._name = name
        self._digests = dict(digests) or {"": name.encode()}
        self._first = fingerprint(self._digests)
        self._first_id = given_id or (self._first if digests else name)
        self._given_id = given_id
        self._unseen: set[str] = set()  # Tensors that were written where we could not look.
        self._updating = False
        self._version = NO_VERSION
        self._version_is_newer = False  # Than the last change.

    @cached_property
    def identity(self) -> str:
        if self._updating:
            return UNKNOWN_WEIGHTS
        if self._unseen or not self._digests:
            return self._version if self._version_is_newer else UNKNOWN_WEIGHTS
        now = fingerprint(self._digests)
        own = self._first_id if now == self._first else now
        return own if self._version in (NO_VERSION, own) else f"{own}@{self._version}"

    @property
    def name(self) -> str:
        """The model's name and commit, for as long as those describe the weights."""
        return self._name if self.identity == self._first_id and not self._given_id else ""

    def on_tensor(self, name: str, digest: bytes) -> None:
        self._digests[name] = digest
        self._unseen.discard(name)
        self._on_change()

    def begin_checkpoint(self) -> None:
        """All tensors are about to be replaced."""
        self._digests, self._unseen, self._updating = {}, set(), False
        self._on_change()

    def fill_in(self, digests: Digests) -> None:
        """From the checkpoint's files. What was seen on its way in stands: files can change."""
        self._digests = digests | self._digests
        self._unseen -= digests.keys()
        self._on_change()

    def on_unseen(self, names: Iterable[str] | None = None) -> None:
        """These tensors, or any, now hold what nobody has sampled."""
        self._unseen.update(self._digests if names is None else names)
        self._on_change()

    def begin_update(self) -> None:
        if self._updating:  # The last one failed, perhaps with tensors taken and not applied.
            self.on_unseen()
        self._updating = True
        self._on_change()

    def finish_update(self) -> None:
        self._updating = False
        self._on_change()

    def on_version(self, version: str) -> None:
        """A version that stays the same over a change says nothing of the new weights."""
        version = short_text(str(version).strip() or NO_VERSION, MAX_ID_LENGTH)
        if version != self._version:
            self._version, self._version_is_newer = version, version != NO_VERSION
            vars(self).pop("identity", None)

    def _on_change(self) -> None:
        self._version_is_newer = False
        vars(self).pop("identity", None)
