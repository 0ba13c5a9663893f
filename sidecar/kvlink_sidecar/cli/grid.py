"""Draws a fleet's links as a grid: a row for each decoder, and a column for each prefiller.

The links that carry only prefixes get a grid of their own.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.render import COLOURS, Row

# Beyond this, also in a pipe, a cell shrinks to one character.
WIDEST = 160
LABEL_WIDTH = 20
MAX_UNREADY = 20
_MARKS = {"connecting": "c", "stalled": "S", "failed": "F", "incompatible": "X", "closing": "-"}
_SPEEDS = ((0.002, "."), (0.02, "o"), (float("inf"), "O"))
_LEGEND = (
    "ready, with a probe of:  . under 2 ms   o under 20 ms   O more\n"
    "c connecting   S stalled   F failed   X incompatible   - closing   blank: no link"
)
# By `for_prefixes`: the corner's text, and the roles that have a row and a column with no link too.
_GRIDS = {
    False: ("DECODER \\ PREFILLER", "kv_consumer", "kv_producer"),
    True: ("READER \\ HOLDER", "replica", "replica"),
}

Links = Mapping[tuple[str, str], Row]


def draw(links: Sequence[Row], engines: Sequence[Row], width: int) -> RenderableType:
    parts: list[RenderableType] = []
    for for_prefixes, (corner, *roles) in _GRIDS.items():
        its = [link for link in links if link["for_prefixes"] == for_prefixes]
        readers, holders = (
            sorted({x[side] for x in its} | {e["engine_id"] for e in engines if e["role"] == role})
            for side, role in zip(("decoder", "prefiller"), roles, strict=True)
        )
        if readers and holders:
            by_pair = {(link["decoder"], link["prefiller"]): link for link in its}
            lines = list(_in_words(corner, readers, holders, by_pair))
            if max(line.cell_len for line in lines) > (room := min(width, WIDEST)):
                lines = list(_in_marks(readers, holders, by_pair, room))
            parts += [*lines, Text()]
    if not parts:
        return Text("no decoder has a prefiller to link to")

    unready = [link for link in links if link["state"] != "ready"]
    if unready:
        columns = "decoder", "prefiller", "state", "reason"
        parts += [render.table(unready[:MAX_UNREADY], columns), Text()]
    summary = render.counts(Counter(sorted(link["state"] for link in links)))
    if len(unready) > MAX_UNREADY:
        summary.append("; --json lists them all")
    ways = Counter(sorted(link["transport"] for link in links if link["state"] == "ready"))
    on = [Text("transports: ") + render.counts(ways)] * bool(ways)
    return Group(*parts, *on, Text("links: ") + summary)


def _in_words(
    corner: str, decoders: list[str], prefillers: list[str], links: Links
) -> Iterator[Text]:
    rows = [[Text(corner, "bold"), *map(render.cell, prefillers)]]
    rows += [[render.cell(d), *(_word(links.get((d, p))) for p in prefillers)] for d in decoders]
    widths = [max(text.cell_len for text in column) for column in zip(*rows, strict=True)]
    for row in rows:
        for number, (text, width) in enumerate(zip(row, widths, strict=True)):
            text.align("right" if number else "left", width)
        yield Text("  ").join(row)


def _word(link: Row | None) -> Text:
    if link is None:
        return Text("-")
    if link["state"] == "ready":
        return Text(f"{link['probe_seconds'] * 1000:.1f} ms", COLOURS["ready"])
    return render.cell(link["state"], coloured=True)


def _in_marks(
    decoders: list[str], prefillers: list[str], links: Links, width: int
) -> Iterator[Text]:
    """Columns are numbered, and come in tens. Those that do not fit go in a further band."""
    labels = _labels(decoders)
    indent = labels[0].cell_len + 1
    band = max(1, (width - indent + 1) // 11) * 10
    for start in range(0, len(prefillers), band):
        tens = range(start, min(start + band, len(prefillers)), 10)
        yield Text(" " * indent + "".join(f"{ten:<11}" for ten in tens).rstrip(), "bold")
        for decoder, label in zip(decoders, labels, strict=True):
            groups = (
                Text().join(_mark(links.get((decoder, p))) for p in prefillers[ten : ten + 10])
                for ten in tens
            )
            yield Text(" ").join([label, *groups])
        yield Text()
    yield Text(_LEGEND)
    yield Text()
    keys = [Text(f"{n:>3} ", "bold") + label for n, label in enumerate(_labels(prefillers))]
    across = max(1, width // (keys[-1].cell_len + 1))
    for start in range(0, len(keys), across):
        yield Text(" ").join(keys[start : start + across])


def _mark(link: Row | None) -> Text:
    if link is None:
        return Text(" ")
    speed = next((mark for limit, mark in _SPEEDS if link["probe_seconds"] < limit), "O")
    mark = speed if link["state"] == "ready" else _MARKS.get(link["state"], "?")
    return Text(mark, COLOURS.get(link["state"], ""))


def _labels(ids: list[str]) -> list[Text]:
    """All of one width. A long id loses its middle, since ids differ at one end or the other."""
    half = LABEL_WIDTH // 2
    names = [render.cell(id_).plain for id_ in ids]
    labels = [Text(n if len(n) <= LABEL_WIDTH else f"{n[: half - 1]}~{n[-half:]}") for n in names]
    width = max(label.cell_len for label in labels)
    for label in labels:
        label.align("left", width)
    return labels
