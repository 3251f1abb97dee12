"""For a flipped document: when each case accepted each position, and the first token that differs."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from raybench.analysis import traces
from raybench.analysis.rows import CaseRow, Row
from raybench.report.figures import ACCENT, BLUE, INK, MUTED, Figure, Json, axis_style, layout, text
from raybench.report.panels import Panel
from raybench.store.results import Results

_MARKERS = ({"symbol": "circle-open", "size": 9, "color": BLUE}, {"symbol": "circle", "size": 5, "color": INK})


def drawn(
    results: Results, panel: Panel, cases: tuple[CaseRow, CaseRow], pairs: list[tuple[int, int]]
) -> list[Figure | None]:
    """A figure for each pair of document ids, which are the reference's and the other case's. None without traces."""
    wanted = {(case["case_id"], doc_id) for pair in pairs for case, doc_id in zip(cases, pair, strict=True)}
    samples: dict[tuple[Any, ...], Row] = {}
    for piece in results.sample_pieces(case_ids=[case["case_id"] for case in cases], columns=traces.COLUMNS):
        keys = zip(*(piece[name].to_pylist() for name in ("case_id", "doc_id", "repeat")), strict=True)
        for index, (case_id, doc_id, repeat) in enumerate(keys):
            if repeat == 0 and (case_id, doc_id) in wanted:
                samples[case_id, doc_id] = piece.slice(index, 1).to_pylist()[0]
    figures = []
    for pair in pairs:
        first, second = (traces.trace_of(c, samples[c["case_id"], d]) for c, d in zip(cases, pair, strict=True))
        figures.append(_figure(panel, first, second) if first and second else None)
    return figures


def _figure(panel: Panel, reference: traces.Trace, other: traces.Trace) -> Figure:
    both = reference, other
    names = ("Reference" if reference.case["reference"] else "Best score", "This case")
    data = [_points(*parts) for parts in zip(both, names, _MARKERS, strict=True)]
    sentences = []
    position = _first_difference(reference, other)
    if position is not None:
        forwards = [each.tokens[position].forward for each in both if position < len(each.tokens)]
        data.append(_rings("First token that differs", position, forwards, "diamond-open", ACCENT))
        sentences.append(f"The first token that differs is at position {position}.")
        sentences += (f"{name} {each.account(position)}." for name, each in zip(names, both, strict=True))
    parted = traces.parting(reference, other)
    if parted and parted.position != position:
        data.append(_rings("First forward that differs", parted.position, [parted.forward], "square-open", MUTED))
        sentences.append(f"The first forward that differs is forward {parted.forward}, at position {parted.position}.")
    caption = " ".join(sentences) or "Both answers have the same tokens from the same forwards."
    axes = {"xaxis": axis_style("Position in the answer"), "yaxis": axis_style("Accepted at forward")}
    title = f"{panel.title}, document {other.sample['doc_id']}"
    name = f"trace-{other.case['case_id'][:8]}-{other.sample['doc_id']}"
    return Figure(name, caption, data, layout(300, title, is_simulated=panel.is_simulated, showlegend=True, **axes))


def _first_difference(first: traces.Trace, second: traces.Trace) -> int | None:
    """The leftmost position that holds different tokens, or at which only one answer has ended."""
    pairs = zip_longest(*([token.id for token in each.tokens] for each in (first, second)))
    return next((position for position, (ours, theirs) in enumerate(pairs) if ours != theirs), None)


def _rings(name: str, position: int, forwards: Sequence[int | None], symbol: str, colour: str) -> Json:
    marker = {"symbol": symbol, "size": 18, "color": colour, "line": {"width": 2}}
    places = {"x": [position] * len(forwards), "y": forwards}
    return {**places, "name": name, "mode": "markers", "marker": marker, "hoverinfo": "skip"}


def _points(trace: traces.Trace, name: str, marker: Json) -> Json:
    tokens = [token for token in trace.tokens if token.forward is not None]
    hover = [f"{text(repr(t.text))}<br>forward {t.forward}, confidence {t.confidence:.3f}" for t in tokens]
    places = {"x": [token.position for token in tokens], "y": [token.forward for token in tokens]}
    return {**places, "name": name, "mode": "markers", "marker": marker, "hovertext": hover, "hoverinfo": "text+name"}
