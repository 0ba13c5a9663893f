"""Cuts news into messages that stay within the size limit."""

from collections.abc import Iterable, Iterator

from kvlink_proto.v1.peer_pb2 import Accusation, Gossip
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.limits import PAGE_BYTES


def pages(news: Iterable[Record | Accusation]) -> Iterator[Gossip]:
    page, size = Gossip(), 0
    for item in news:
        if size >= PAGE_BYTES:
            yield page
            page, size = Gossip(), 0
        if isinstance(item, Record):
            page.update.records.append(item)
        else:
            page.update.accusations.append(item)
        size += item.ByteSize()
    if size:
        yield page
