"""Which part of a push request's KV to read next."""

from dataclasses import dataclass

from kvlink_connector.load.searches import Search
from kvlink_connector.wire.board import Posting
from kvlink_connector.wire.params import read_offer
from kvlink_connector.wire.push import Part


@dataclass
class Stream:
    search: Search
    started: bool = False  # vLLM has named the blocks to read into.
    _followed: Posting | None = None
    _tokens: int = 0  # How many have been asked for.

    @property
    def news(self) -> bool:
        return self.search.posting is not self._followed and not self.search.error

    def next_part(self, in_flight: bool, in_parts: bool) -> Part | None:
        """The caller posts it. Unless it reads `in_parts`, the last one is the whole."""
        posting, sought = self.search.posting, self.search.sought
        assert posting is not None
        if self._followed and posting.run != self._followed.run:
            if in_flight:  # Its bytes may be another request's, and must not land last.
                return None
            self._tokens = 0
        self._followed, start = posting, self._tokens
        assert sought.tokens is not None
        if posting.params:
            blocks = read_offer(posting.params).remote_block_ids
            return Part(sought, start, sought.tokens, blocks, is_last=True)
        alike = in_parts and posting.block_sizes == sought.block_sizes
        # vLLM takes a last read with no blocks for a local hit, and finishes nothing after it.
        if not (alike and start < posting.tokens < sought.tokens):
            return None
        self._tokens = posting.tokens
        return Part(sought, start, posting.tokens, posting.blocks)
