"""Diffulex's length stops, and the `exact_length` option that evens them out."""

from collections.abc import Iterator, Sequence
from typing import Any

from raybench.config.settings import Settings
from raybench.records import MAX_TOKENS

_NO_CAP = 2**30


def window(settings: Settings) -> int:
    return int(settings["block_size"] * settings["buffer_size"])


def sampling_for(settings: Settings) -> dict[str, Any]:
    """The sampling arguments to decode with."""
    sampling = settings.sampling()
    if settings["exact_length"]:
        # A request ends once its window, masks included, reaches max_tokens; and no max_nfe means a guessed cap.
        sampling["max_tokens"] += window(settings)
        sampling["max_nfe"] = sampling["max_nfe"] or _NO_CAP
    return sampling


def is_full(settings: Settings, generated: Sequence[int], mask: int, eos: int | None) -> bool:
    """Whether a request with `exact_length` has all the tokens that it keeps. It ends then, whatever masks follow."""
    kept = generated[: settings["max_tokens"]]
    has_ended = eos in kept and not settings["ignore_eos"]
    return settings["exact_length"] and len(kept) == settings["max_tokens"] and mask not in kept and not has_ended


def tokens_to_go(settings: Settings, generated: Sequence[int], mask: int) -> int:
    """How many of the tokens that a full answer keeps are not filled yet."""
    kept = generated[: settings["max_tokens"]]
    return int(settings["max_tokens"] - len(kept) + kept.count(mask))


def trimmed(settings: Settings, output_ids: list[int], finish_reason: str) -> tuple[list[int], str]:
    """The output without the surplus that `sampling_for` asked for."""
    if settings["exact_length"] and len(output_ids) > settings["max_tokens"]:
        return output_ids[: settings["max_tokens"]], MAX_TOKENS
    return output_ids, finish_reason


def window_notices(settings: Settings) -> Iterator[str]:
    if not settings["exact_length"] and 4 * window(settings) > settings["max_tokens"]:
        yield (
            f"the window (block_size x buffer_size) is over a quarter of max_tokens={settings['max_tokens']}. "
            "A request ends when its window reaches that length, masks included, so larger windows get shorter "
            "answers. Set eval.exact_length to give every case the same real length."
        )
