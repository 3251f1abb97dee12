"""From the features of masks to candidate tokens and confidences."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from raybench.engines.torch.states import Model, Result, Score
from raybench.engines.torch.tokenizer import Tokenizer

_LOGITS_AT_ONCE = 2**25


class Scorer:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self._model = model
        self._mask = tokenizer.mask
        self._size = tokenizer.size

    def greedy(self, asked: Sequence[tuple[Result, int]]) -> None:
        """Extend each result's `greedy` to that many rows."""
        places = [(result, row) for result, count in asked for row in range(len(result.greedy), count)]
        if not places:
            return
        scores: list[Score] = []
        for logits in self._logits([result.features[len(result.greedy) : count] for result, count in asked]):
            # Flipped, because Diffulex takes the highest id on a tie.
            tokens = logits.shape[1] - 1 - logits.flip(1).argmax(1)
            scores += _scores(logits.softmax(1), tokens)
        for (result, _), score in zip(places, scores, strict=True):
            result.greedy.append(score)

    def sampled(self, asked: Sequence[tuple[Tensor, float, torch.Generator]]) -> list[list[Score]]:
        """For each item of features, temperature and generator, a draw for each row."""
        rows = (row for logits in self._logits([features for features, _, _ in asked]) for row in logits)
        draws = []
        for features, temperature, generator in asked:
            logits = torch.stack([next(rows) for _ in range(len(features))])
            # Shifted first, so that a tiny temperature cannot overflow.
            probabilities = ((logits - logits.amax(1, keepdim=True)) / max(temperature, 1e-30)).softmax(1)
            draws.append(_scores(probabilities, torch.multinomial(probabilities, 1, generator=generator)[:, 0]))
        return draws

    def _logits(self, features: list[Tensor]) -> Iterator[Tensor]:
        for part in torch.cat(features).split(max(_LOGITS_AT_ONCE // self._model.vocab_size, 1)):
            logits = self._model.logits(part).float()
            logits[:, self._size :] = -torch.inf
            logits[:, self._mask] = -torch.inf
            yield logits


def _scores(probabilities: Tensor, tokens: Tensor) -> list[Score]:
    confidences = probabilities.gather(1, tokens[:, None])[:, 0]
    if confidences.isnan().any():
        raise FloatingPointError("the model's logits are not finite. Check its weights, adapter and dtype.")
    return list(zip(tokens.tolist(), confidences.tolist(), strict=True))
