"""A comparison for people to read: its cells and details, and all of it as Markdown for a pull request."""

import re
from collections.abc import Sequence
from typing import Any

from raybench.analysis.comparison import Comparison, Match

_LISTED_CASES = 20
_LISTED_DOCUMENTS = 30
_MARKDOWN_ROWS = 100


def cells(comparison: Comparison) -> list[dict[str, Any]]:
    """A short row for each match."""
    has_tasks = len({match.case["task"] for match in comparison.matches}) > 1
    has_throughput = any(match.throughput_ratio for match in comparison.matches)
    rows = []
    for match in comparison.matches:
        row = match.row()
        is_paired = match.change is not None
        rows.append(
            {
                "case_id": match.case["case_id"],
                **({"task": row["task"]} if has_tasks else {}),
                **match.params,
                "verdict": match.verdict,
                "points": f"{row['difference_points']:+.2f}" if is_paired else None,
                "p_holm": None if match.p_holm is None else f"{match.p_holm:.2g}",
                "flips": f"-{row['lost']} +{row['gained']}" if is_paired else None,
                "tpf": _ratio(row["new_tpf"] and row["old_tpf"] and row["new_tpf"] / row["old_tpf"]),
                **({"tok/s": _ratio(match.throughput_ratio)} if has_throughput else {}),
                "interval": f"{row['difference_low']:+.2f} to {row['difference_high']:+.2f}" if is_paired else None,
                "scores": " to ".join("-" if row[n] is None else f"{row[n]:.4g}" for n in ("old_score", "new_score")),
            }
        )
    return rows


def _ratio(value: float | None) -> str | None:
    return f"x{value:.2f}" if value else None


def details(comparison: Comparison) -> list[str]:
    """A line for each case that failed, or in which a document flipped."""
    lines = [line for line in map(_detail, comparison.matches) if line]
    if len(lines) > _LISTED_CASES:
        lines[_LISTED_CASES:] = [f"{len(lines) - _LISTED_CASES:,} more cases have details, in --format json."]
    return lines


def _detail(match: Match) -> str | None:
    parts = [match.reason] if match.reason else []
    if match.change:
        flips = {"lost": match.change.lost, "gained": match.change.gained}
        parts += [f"documents {what}: {_listed(ids)}" for what, ids in flips.items() if ids]
    return f"{match.name}: {match.verdict}; {'; '.join(parts)}" if parts else None


def _listed(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - _LISTED_DOCUMENTS:,} more" if len(ids) > _LISTED_DOCUMENTS else ""
    return ", ".join(map(str, ids[:_LISTED_DOCUMENTS])) + more


def markdown_text(value: Any) -> str:
    """One line in which no Markdown, HTML, link or mention is live."""
    line = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", "-" if value is None else str(value)).split())
    line = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^#", r"\\\g<0>", line)
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # GitHub finds mentions and addresses after it has undone escapes, but not across a word joiner.
    return re.sub(r"@|:(?=//)|(?<=www)\.", r"\g<0>&#8288;", line)


def markdown(comparison: Comparison) -> str:
    rows = cells(comparison)
    table = [list(map(markdown_text, rows[0])), ["---"] * len(rows[0])]
    table += [list(map(markdown_text, row.values())) for row in rows[:_MARKDOWN_ROWS]]
    blocks = [f"**{markdown_text(comparison.summary())}**", "\n".join(f"| {' | '.join(line)} |" for line in table)]
    if len(rows) > _MARKDOWN_ROWS:
        blocks.append(f"{len(rows) - _MARKDOWN_ROWS:,} more cases are not listed.")
    if any(match.case["simulated"] for match in comparison.matches):
        blocks.append("Simulated: the answers are made up.")
    for title, lines in (("What else differs", comparison.remarks()), ("Details", details(comparison))):
        if lines:
            blocks.append("\n".join([f"#### {title}", *(f"- {markdown_text(line)}" for line in lines)]))
    return "\n\n".join(blocks) + "\n"
