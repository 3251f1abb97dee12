"""From the logits of masks to their scores, on the device. Both executors use this."""

import functools
import operator
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from raybench.engines.decoding.scores import Measure, Scores

_LOGITS_AT_ONCE = 2**26


def in_pieces(features: Tensor, vocabulary: int) -> Iterator[Tensor]:
    """Few enough rows at a time that their logits stay small beside the model."""
    yield from features.split(max(_LOGITS_AT_ONCE // vocabulary, 1))


def forbid(logits: Tensor, *, mask: int, tokenizer_size: int) -> Tensor:
    """Rule out, in place, the mask and the ids that stand for no text."""
    logits[:, tokenizer_size:] = -torch.inf
    logits[:, mask : mask + 1] = -torch.inf
    return logits


def greedy(logits: Tensor, measures: Collection[Measure]) -> Scores:
    """The probabilities keep the dtype of the logits."""
    # Flipped, because Diffulex takes the highest id on a tie.
    tokens = logits.shape[1] - 1 - logits.flip(1).max(1).indices
    return _scores(logits.softmax(1), tokens, measures)


def drawn(logits: Tensor, temperature: float, generator: torch.Generator, measures: Collection[Measure]) -> Scores:
    # Shifted first, so that a tiny temperature cannot overflow.
    probabilities = ((logits - logits.amax(1, keepdim=True)) / max(temperature, 1e-30)).softmax(1)
    return _scores(probabilities, torch.multinomial(probabilities, 1, generator=generator)[:, 0], measures)


def joined(pieces: list[Scores]) -> Scores:
    return functools.reduce(operator.add, pieces) if pieces else Scores([], [])


def _scores(probabilities: Tensor, tokens: Tensor, measures: Collection[Measure]) -> Scores:
    confidences = probabilities.gather(1, tokens[:, None])[:, 0]
    if confidences.isnan().any():
        raise FloatingPointError("the model's logits are not finite. Check its weights, adapter and dtype.")
    scores = Scores(tokens.tolist(), confidences.tolist())
    if "margin" in measures:
        runners_up = probabilities.scatter(1, tokens[:, None], 0.0).amax(1)
        scores.margin = (confidences.float() - runners_up.float()).tolist()
    if "entropy" in measures:
        scores.entropy = torch.special.entr(probabilities.float()).sum(1).tolist()
    return scores
