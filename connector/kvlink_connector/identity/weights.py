"""Whose weights one worker has, through every change that it is told of. Sans-IO."""

from collections.abc import Iterable
from typing import NamedTuple

from kvlink_connector.identity.fingerprint import Digests, fingerprint, short_text
from kvlink_connector.settings import MAX_ID_LENGTH
from kvlink_proto.pairing import IN_MEMORY, UNKNOWN_WEIGHTS

NO_VERSION = "default"  # vLLM's weight version, until somebody sets one.
HIDDEN = "hidden "  # Before the name of a parameter whose checksum does not cover its bytes.
BUFFER = "buffer "  # Before the name of a buffer that was written to. No checkpoint describes it.
MAX_ERROR_LENGTH = 300
_REST = ""  # Among unseen tensors: those whose names we do not know.


class Identity(NamedTuple):
    weights: str
    checksum: str = ""  # A second name, which only the same rank of the same layout can share.
    error: str = ""  # Why the weights are unknown.


class Weights:
    """It starts as a model with no weights. Tell it what was loaded, and then call `on_started`."""

    def __init__(self, layout: str | None) -> None:
        """`layout` says which shard this rank has. It is None if no checksum can name weights."""
        self._layout = layout
        self._digests: Digests = {}  # Of tensors in checkpoint form.
        self._from_files = False  # So `_digests` has every tensor's name.
        self._unseen: set[str] = set()  # Tensors that no longer are as `_digests` says.
        self._sums: Digests = {}  # Of the parameters, as they were last seen.
        self._hidden_changed = False  # In a way that neither digests nor checksums show.
        self._error = self._blind = ""
        self._updating = False
        self._given_id = self._first = ""
        self._changed = False
        self._version = NO_VERSION
        self._version_is_newer = False  # Than the last change.
        self._identity: Identity | None = None

    @property
    def identity(self) -> Identity:
        self._identity = self._identity or self._identify()
        return self._identity

    @property
    def failure(self) -> str:
        """The error that has left them unknown, if one has. Weights that come later are not one."""
        return self.identity.error if self._error or self._blind else ""

    def on_started(self, given_id: str) -> None:
        self._given_id, self._first, self._changed = given_id, self._fingerprint(), False
        self._identity = None

    def on_checkpoint(self, digests: Digests) -> None:
        """vLLM has loaded these files. Tensors that they lack are as they were."""
        self._unseen.discard(_REST)
        self._from_files = True
        for name, digest in digests.items():
            self.on_tensor(name, digest)

    def on_tensor(self, name: str, digest: bytes) -> None:
        self._digests[name] = digest
        self._unseen.discard(name)
        if not self._unseen:
            self._error, self._hidden_changed = "", False
        self._on_change()

    def on_unseen(self, names: Iterable[str] | None = None) -> None:
        """These tensors, or any, now hold what nobody has hashed."""
        self._hidden_changed = True
        self._lose(names)

    def on_error(self, error: str) -> None:
        self._error = error
        self.on_unseen()

    def expect(self, sums: Digests) -> None:
        """These parameters have changed for a reason that this object has been told of."""
        shown = {name.removeprefix(HIDDEN) for name in sums}
        kept = (item for item in self._sums.items() if item[0].removeprefix(HIDDEN) not in shown)
        self._sums, self._identity = dict(kept) | sums, None

    def on_checksums(self, sums: Digests, expected: bool = False) -> None:
        """Of all parameters. A change that is not expected is a direct write."""
        if sums != self._sums and not expected:
            self._hidden_changed |= _hidden(sums) != _hidden(self._sums)
            self._lose(None)
        self._sums, self._blind, self._identity = sums, "", None

    def on_blind(self, error: str) -> None:
        """No checksums could be taken. The next ones are compared with the last."""
        self._blind = error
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
            self._identity = None

    def _identify(self) -> Identity:
        if self._updating:
            return Identity(UNKNOWN_WEIGHTS, error="a weight update has not finished")
        known = self._fingerprint()
        if self._given_id and (not self._changed or (known and known == self._first)):
            return Identity(self._with_version(self._given_id))
        if not known and self._version_is_newer:
            return Identity(self._version)
        if error := self._error or self._blind:
            return Identity(UNKNOWN_WEIGHTS, error=short_text(error, MAX_ERROR_LENGTH))
        checksum = self._checksum()
        if known or checksum:
            return Identity(self._with_version(known) if known else checksum, checksum)
        error = "KVLink has not seen them as a checkpoint, and no checksum covers this model"
        return Identity(UNKNOWN_WEIGHTS, error=error)

    def _fingerprint(self) -> str:
        written = any(name.startswith(BUFFER) for name in self._sums)
        known = self._digests and not (self._unseen or self._blind or written)
        return fingerprint(self._digests) if known else ""

    def _checksum(self) -> str:
        if self._layout is None or not self._sums:
            return ""
        about, hidden = [self._layout, self._version], _hidden(self._sums)
        if hidden:  # Nobody can write to those directly, so the digests still describe them.
            if self._hidden_changed or not self._digests:
                return ""
            about.append(fingerprint(self._digests))
        sums = {name: each for name, each in self._sums.items() if name not in hidden}
        return IN_MEMORY + fingerprint(sums | {"": repr(about).encode()}).partition(":")[2]

    def _with_version(self, own: str) -> str:
        return own if self._version in (NO_VERSION, own) else f"{own}@{self._version}"

    def _lose(self, names: Iterable[str] | None) -> None:
        self._unseen.update(self._digests if names is None else names)
        if names is None and not self._from_files:
            self._unseen.add(_REST)
        self._on_change()

    def _on_change(self) -> None:
        self._changed, self._version_is_newer, self._identity = True, False, None


def _hidden(sums: Digests) -> Digests:
    return {name: each for name, each in sums.items() if name.startswith(HIDDEN)}
