"""From the logits of masks to their scores, on the device. Both executors use this."""

import functools
import math
import operator
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from raybench.engines.decoding.scores import Measure, Sampling, Scores

_LOGITS_AT_ONCE = 2**26


def rows_at_once(vocabulary: int) -> int:
    """Few enough that their logits stay small beside the model."""
    return max(_LOGITS_AT_ONCE // vocabulary, 1)


def in_pieces(features: Tensor, vocabulary: int) -> Iterator[Tensor]:
    yield from features.split(rows_at_once(vocabulary))


def forbid(logits: Tensor, *, mask: int, tokenizer_size: int) -> Tensor:
    """Rule out, in place, the mask and the ids that stand for no text."""
    logits[:, tokenizer_size:] = -torch.inf
    logits[:, mask : mask + 1] = -torch.inf
    return logits


def greedy(logits: Tensor, sampling: Sampling, measures: Collection[Measure]) -> Scores:
    """The probabilities keep the dtype of the logits."""
    last = logits.shape[1] - 1
    tokens = last - logits.flip(1).max(1).indices if sampling.prefers_high_ids else logits.max(1).indices
    return _scores(_nucleus(logits, sampling.top_p).softmax(1), tokens, measures)


def drawn(logits: Tensor, noise: Tensor, sampling: Sampling, measures: Collection[Measure]) -> Scores:
    """`noise` is exponential. The token whose probability over its noise is highest is a draw, as by Gumbel noise."""

    def tempered(values: Tensor) -> Tensor:
        # Shifted first, so that a tiny temperature cannot overflow.
        return (values - values.amax(1, keepdim=True)) / max(sampling.temperature, 1e-30)

    if sampling.tempers_confidence:
        probabilities = chances = _nucleus(tempered(logits), sampling.top_p).softmax(1)
    else:
        logits = _nucleus(logits, sampling.top_p)
        probabilities, chances = logits.softmax(1), tempered(logits).softmax(1)
    return _scores(probabilities, (chances / noise.clamp_(min=1e-30)).argmax(1), measures)


def _nucleus(logits: Tensor, top_p: float) -> Tensor:
    """A token stays if the likelier ones add up to at most `top_p`."""
    if top_p >= 1:
        return logits
    ordered, order = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    is_beyond = ordered.cumsum(1) - ordered > top_p
    # Tokens that tie with the likeliest stay too, since any of them may be the candidate.
    is_beyond &= ordered < ordered[:, :1]
    return logits.masked_fill(is_beyond.scatter(1, order, is_beyond), -torch.inf)


def joined(pieces: list[Scores]) -> Scores:
    return functools.reduce(operator.add, pieces) if pieces else Scores([], [])


def _scores(probabilities: Tensor, tokens: Tensor, measures: Collection[Measure]) -> Scores:
    confidences = probabilities.gather(1, tokens[:, None])[:, 0]
    scores = Scores(tokens.tolist(), confidences.tolist())
    if math.isnan(sum(scores.confidence)):
        raise FloatingPointError("the model's logits are not finite. Check its weights, adapter and dtype.")
    if "margin" in measures:
        runners_up = probabilities.scatter(1, tokens[:, None], 0.0).amax(1)
        scores.margin = (confidences.float() - runners_up.float()).tolist()
    if "entropy" in measures:
        scores.entropy = torch.special.entr(probabilities.float()).sum(1).tolist()
    return scores
