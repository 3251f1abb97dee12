"""A paper's table as plain text, Markdown or LaTeX. In each, what users wrote stays text."""

import itertools
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from raybench.analysis.labels import heading, short_names, spelt
from raybench.analysis.paper_table import AVERAGE, Cell, Column, PaperTable
from raybench.analysis.timings import concurrency_of
from raybench.report.comparison import markdown_text
from raybench.report.output import one_line
from raybench.report.text_table import lay_out

_TITLES = {
    **{"score": "Score", "tpf": "TPF", "speedup": "Speed-up", "difference": "Difference"},
    **{"output_tokens_per_s": "Tokens/s", "rows_per_token": "Rows/token", "nfe": "NFE", AVERAGE: "Average"},
}
_TIMES = "\u00d7"
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\`{}"},
    # After `\\` or a rule, these would be read as its options.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
    **{"\u2264": r"$\le$", "\u2265": r"$\ge$", "\u2212": "$-$", "\u2013": "--", "\u2014": "---", "\u2019": "'"},
    **{"±": r"$\pm$", _TIMES: r"$\times$", "\u00df": r"\ss{}", "\u00f8": r"\o{}", "\u00b5": r"$\mu$"},
}
_GREEK = {"LAMDA": "lambda", "OMICRON": "mathrm{o}", "FINAL SIGMA": "varsigma"}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


@dataclass(frozen=True)
class _Style:
    text: Callable[[str], str]
    bold: str
    dagger: str
    """Marks the reference."""


def _latex_character(character: str) -> str:
    """pdfLaTeX stops at a character that it has no glyph for, so the output is ASCII."""
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    if "\u03b1" <= character <= "\u03c9":
        name = unicodedata.name(character).removeprefix("GREEK SMALL LETTER ")
        return f"$\\{_GREEK.get(name, name.lower())}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _latex_text(text: str) -> str:
    return "".join(map(_latex_character, one_line(text).replace("--", "-\0-"))).replace("\0", "{}")


def _figure(cell: Cell | None, column: Column, style: _Style) -> str:
    if cell is None:
        return style.text("\u2013")
    number = f"{cell.number:{'+' if column.value == 'difference' else ''}.{cell.decimals}f}".replace("-", "\u2212")
    text = style.bold.format(style.text(number)) if cell.is_best else style.text(number)
    if column.value == "speedup":
        text += style.text(_TIMES)
    if cell.margin is not None:
        text += " " + style.text(f"± {cell.margin:.1f}")
    return text + style.dagger if cell.is_reference else text


def _body(table: PaperTable, style: _Style) -> list[list[str]]:
    short = {name: short_names(name, (line.settings[name] for line in table.lines)) for name in table.down}
    rows = []
    for line in table.lines:
        given = ("\u2013" if value is None else short[name][spelt(value)] for name, value in line.settings.items())
        labels = list(map(style.text, given)) or [""]
        last = max((index for index, value in enumerate(line.settings.values()) if value is not None), default=0)
        labels[last] += style.dagger if line.is_reference else ""
        rows.append([*labels, *(_figure(line.cells.get(column), column, style) for column in table.columns)])
    return rows


def _down(table: PaperTable, style: _Style) -> list[str]:
    return [style.text(heading(name)) for name in table.down] or [""]


def _title(name: str, style: _Style) -> str:
    concurrency = concurrency_of(name)
    return style.text(f"Tokens/s at {concurrency}" if concurrency else _TITLES.get(name, name))


def _value_title(column: Column, style: _Style) -> str:
    return _title(column.value, style) + (f" ({_title(column.measure, style)})" if column.measure else "")


def _spans(table: PaperTable) -> list[tuple[str, int]]:
    return [
        (across, len(list(alike))) for across, alike in itertools.groupby(column.across for column in table.columns)
    ]


def _notes(table: PaperTable, style: _Style) -> list[str]:
    is_marked = any(line.is_reference or any(c.is_reference for c in line.cells.values()) for line in table.lines)
    marked = [f"{style.dagger} The reference."] if is_marked else []
    each = style.text(" and ".join(map(heading, table.best_for)))
    best = [f"{style.bold.format('The best')} is marked for each {each}."] if each else []
    return [*marked, *best, *map(style.text, table.notes)]


def plain(table: PaperTable) -> str:
    style = _Style(lambda text: one_line(text).replace("\u2212", "-").replace("\u2013", "-"), "[{}]", "*")
    down = _down(table, style)
    above = [_title(across, style) if index == 0 else "" for across, span in _spans(table) for index in range(span)]
    rows = [[""] * len(down) + above, down + [_value_title(c, style) for c in table.columns], *_body(table, style)]
    lines = lay_out(filter(any, rows), [False] * len(down) + [True] * len(table.columns))
    return "\n".join([*lines, *_notes(table, style)]) + "\n"


def markdown(table: PaperTable) -> str:
    style = _Style(lambda text: markdown_text(text.replace("\u2212", "-")), "**{}**", "†")
    down = _down(table, style)
    titles = [f"{_title(column.across, style)} {_value_title(column, style)}".strip() for column in table.columns]
    rows = [down + titles, ["---"] * len(down) + ["---:"] * len(titles), *_body(table, style)]
    blocks = ["\n".join(f"| {' | '.join(row)} |" for row in rows), " ".join(_notes(table, style))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(table: PaperTable) -> str:
    """A `tabular` that needs only booktabs. Its notes are comments, to be worked into a caption."""
    style = _Style(_latex_text, "\\textbf{{{}}}", r"$^\dagger$")
    down = _down(table, style)

    def row(cells: list[str]) -> str:
        # After a rule, booktabs reads a leading `(` as an option.
        return ("{}" if cells[0].startswith("(") else "") + " & ".join(cells) + r" \\"

    lines = [f"\\begin{{tabular}}{{{'l' * len(down)}{'r' * len(table.columns)}}}", r"\toprule"]
    above, rules, start = [""] * len(down), [], len(down) + 1
    for across, span in _spans(table):
        above.append(f"\\multicolumn{{{span}}}{{c}}{{{_title(across, style)}}}")
        rules.append(f"\\cmidrule(lr){{{start}-{start + span - 1}}}")
        start += span
    if any(column.across for column in table.columns):
        lines += [row(above), " ".join(rules)]
    lines += [row(down + [_value_title(column, style) for column in table.columns]), r"\midrule"]
    body = _body(table, style)
    blocks = [list(alike) for _, alike in itertools.groupby(body, lambda cells: cells[0])]
    has_blocks = len(down) > 1 and len(blocks) < len(body)
    for index, block in enumerate(blocks):
        lines += [*([r"\midrule"] if index and has_blocks else []), *map(row, block)]
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*(f"% {note}" for note in _notes(table, style)), *lines]) + "\n"


FORMATS = {"table": plain, "markdown": markdown, "latex": latex}
