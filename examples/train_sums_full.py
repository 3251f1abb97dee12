"""Train the model `raybench/sums-full`: python examples/train_sums_full.py OUT_DIR [--steps N]

It is `raybench/sums` after further steps in which every position attends to a whole canvas, as in LLaDA.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from train_sums import (
    BATCH,
    EOS,
    LAYERS,
    MASK,
    OF_EACH_LAYER,
    PAD,
    Weights,
    emphasis_of,
    example,
    features,
    save,
    train,
)

from raybench.engines.weights import locate


def load(folder: Path) -> Weights:
    stored = load_file(folder / "model.safetensors")

    def named(name: str) -> Tensor:
        return stored[f"model.transformer.{name}.weight"].float()

    weights = {name: torch.stack([named(f"blocks.{i}.{name}") for i in range(LAYERS)]) for name in OF_EACH_LAYER}
    weights |= {"wte": named("wte"), "ln_f": named("ln_f"), "head": named("ff_out")}
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def canvases(tokenizer: Tokenizer, luck: random.Random, length: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Clean canvases, which positions a decoder would find masked, and how much each counts in the loss."""
    position = torch.arange(length)
    while True:
        prompt, answer = (tokenizer.encode(part).ids for part in example(luck))
        if (end := len(prompt) + len(answer)) >= length:
            continue
        size = luck.choice([8, 16, 32, 32, 128])
        low = len(prompt) + luck.randrange(len(answer) + 4) // size * size
        # A decoder fills a block mostly from the left, so half of the blocks are masked that way.
        tilt = ((position - low) / size - 0.5) * max(luck.uniform(-3, 3), 0)
        is_open = (position >= low) & (position < low + size) & (torch.rand(length) < luck.uniform(0.03, 1.13) + tilt)
        hidden = is_open | (position >= low + size)
        counted = (is_open / (is_open.sum() / size + 0.2) + 0.1 * hidden) * torch.where(position <= end + 4, 1.0, 0.1)
        yield torch.tensor(prompt + answer + [EOS] * (length - end)), hidden, counted


def losses(weights: Weights, tokenizer: Tokenizer) -> Iterator[Tensor]:
    luck, emphasis = random.Random(2 * 10**6), emphasis_of(tokenizer, weights)
    while True:
        length = luck.randint(132, 180)
        made = canvases(tokenizer, luck, length)
        clean, hidden, counted = map(torch.stack, zip(*(next(made) for _ in range(BATCH)), strict=True))
        seen = features(weights, clean.masked_fill(hidden, MASK), torch.arange(length), None)
        logits = functional.linear(seen, weights["head"]) + 12 * (torch.arange(len(emphasis)) == PAD)
        counted = (counted * emphasis[clean]).flatten()
        each = functional.cross_entropy(logits.flatten(0, 1), clean.flatten(), reduction="none")
        yield (each * counted).sum() / counted.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    folder, steps = locate("raybench/sums"), arguments.steps
    tokenizer, weights = Tokenizer.from_file(str(folder / "tokenizer.json")), load(folder)
    paces = [0.5 * min(1, (step + 1) / 30, (1.01 - step / steps) / 0.7) for step in range(steps)]
    train(weights, losses(weights, tokenizer), paces)
    save(weights, tokenizer, arguments.out)


if __name__ == "__main__":
    main()
