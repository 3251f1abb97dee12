"""The command `trace`: when each token of an answer was accepted, and where two cases parted."""

import colorsys
import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from raybench.cli import options
from raybench.cli.console import harmless, say
from raybench.cli.options import Format
from raybench.cli.tables import print_rows, printing

if TYPE_CHECKING:
    from raybench.analysis.traces import Parting, Trace

log = logging.getLogger(__name__)


def trace(
    case: Annotated[str, typer.Argument(metavar="STORE@CASE", help="A store, and the start of a case's id.")],
    doc: Annotated[int, typer.Option("--doc", metavar="N", min=0, help="The document's id.")],
    other: Annotated[str | None, typer.Argument(metavar="[STORE@CASE]", help="A case to set beside it.")] = None,
    repeat: Annotated[int, typer.Option("--repeat", metavar="N", min=0, help="For a task with repeats.")] = 0,
    form: options.RowFormat = Format.table,
) -> None:
    """Show when each token of an answer was accepted, and how surely. For two cases, show where they parted."""
    from raybench import reading
    from raybench.analysis.traces import parting

    shown = reading.trace([case, other] if other else [case], doc, repeat)
    parted = parting(*shown) if other else None
    if other and shown[0].sample["prompt"] != shown[1].sample["prompt"]:
        log.warning(f"the two cases have different prompts for document {doc}.")
    verdict = _verdict(shown, parted) if other else []
    if form != Format.table:
        print_rows((row for each in shown for row in _rows(each, parted)), form)
        for line in verdict:
            say(line)
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    last = max(each.sample["nfe"] for each in shown)
    has_colour = console.color_system is not None and not console.no_color
    with printing():
        for each in shown:
            console.print(Text(harmless(_heading(each)), "bold"))
            console.print(_answer(each, parted, last) if has_colour else _numbered(each), end="\n\n")
        console.print(_legend(last) if has_colour else "[n] follows the tokens that forward n accepted.")
        for line in verdict:
            console.print(Text(harmless(line)))


def _heading(shown: "Trace") -> str:
    case, sample = shown.case, shown.sample
    score = "" if sample["score"] is None else f"score {sample['score']:g}, "
    return (
        f"case {case['case_id'][:8]} ({shown.described or case['task']}), document {sample['doc_id']}: "
        f"{score}{len(shown.tokens)} tokens in {sample['nfe']} forwards"
    )


def _shade(forward: int, last: int) -> str:
    """From blue for the first forward, through green and yellow, to red for the last."""
    red, green, blue = colorsys.hls_to_rgb(0.62 * (1 - (forward - 1) / max(last - 1, 1)), 0.76, 0.85)
    return f"black on #{round(255 * red):02x}{round(255 * green):02x}{round(255 * blue):02x}"


def _answer(shown: "Trace", parted: "Parting | None", last: int) -> Text:
    text = Text()
    for token in shown.tokens:
        style = _shade(token.forward, last) if token.forward else "dim"
        is_marked = parted is not None and parted.position == token.position
        text.append(harmless(token.text), f"{style} bold underline" if is_marked else style)
    return text


def _legend(last: int) -> Text:
    forwards = sorted({1 + (last - 1) * step // 7 for step in range(8)})
    return Text.assemble("Accepted at forward ", *((f" {forward} ", _shade(forward, last)) for forward in forwards))


def _numbered(shown: "Trace") -> Text:
    following = [token.forward for token in shown.tokens[1:]] + [None]
    pieces = (
        token.text if token.forward in (None, after) else f"{token.text}[{token.forward}]"
        for token, after in zip(shown.tokens, following, strict=False)
    )
    return Text(harmless("".join(pieces)))


def _verdict(shown: list["Trace"], parted: "Parting | None") -> list[str]:
    if parted is None:
        return ["The two answers have the same tokens, from the same forwards, as far as both go."]
    accounts = [f"  case {each.case['case_id'][:8]} {each.account(parted.position)}." for each in shown]
    return [f"They part at forward {parted.forward}, position {parted.position}:", *accounts]


def _rows(shown: "Trace", parted: "Parting | None") -> list[dict[str, Any]]:
    return [
        {
            "case_id": shown.case["case_id"],
            "position": token.position,
            "token_id": token.id,
            "token": token.text,
            "accepted_at": token.forward,
            "confidence": token.confidence,
            "is_parting": parted is not None and parted.position == token.position,
        }
        for token in shown.tokens
    ]


COMMANDS = (trace,)
