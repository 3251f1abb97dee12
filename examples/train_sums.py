"""Train the model `raybench/sums`: python examples/train_sums.py OUT_DIR [--steps N]

It is a block-diffusion model of 0.9M weights in LLaDA's layout. It learns block sizes from 4 to 32 and windows of 1 to
4 blocks, under `multi_bd`'s attention. The default number of steps takes about an hour of one core.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torch.nn import functional

from raybench.tasks.sums import problem

HIDDEN, MLP, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 128, 384, 4, 4, 2, 32
LENGTH, SHORTEST_PROMPT, BATCH = 128, 32, 16
SPECIAL_TOKENS = {"pad_token": "<|pad|>", "eos_token": "<|eos|>", "mask_token": "<|mask|>"}
PAD, EOS, MASK = range(3)
MATRICES = {
    "q_proj": (HIDDEN, HIDDEN),
    "k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "attn_out": (HIDDEN, HIDDEN),
    "ff_proj": (MLP, HIDDEN),
    "up_proj": (MLP, HIDDEN),
    "ff_out": (HIDDEN, MLP),
}
OF_EACH_LAYER = (*MATRICES, "attn_norm", "ff_norm")

Weights = dict[str, Tensor]
"""Those of the layers are stacked."""


def example(luck: random.Random) -> tuple[str, str]:
    made = problem(luck)
    return f"Question: {made['question']}\nAnswer:", f" {made['answer']}"


def make_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(SPECIAL_TOKENS.values())
    trainer = trainers.BpeTrainer(vocab_size=640, special_tokens=special, initial_alphabet=alphabet)
    luck = random.Random(0)
    tokenizer.train_from_iterator(["".join(example(luck)) for _ in range(2000)], trainer)
    return tokenizer


def batches(tokenizer: Tokenizer) -> Iterator[tuple[Tensor, Tensor]]:
    """Texts padded with end tokens, and where each one's answer begins and ends."""
    luck = random.Random(10**6)  # far from the seeds that the task is scored on
    while True:
        texts, spans = [], []
        while len(texts) < BATCH:
            prompt, answer = (tokenizer.encode(part).ids for part in example(luck))
            if (length := len(prompt) + len(answer)) < LENGTH:
                texts.append(prompt + answer + [EOS] * (LENGTH - length))
                spans.append((len(prompt), length))
        yield torch.tensor(texts), torch.tensor(spans)


def initial_weights(vocabulary: int) -> Weights:
    weights = {name: torch.randn(LAYERS, *shape) * 0.5 / math.sqrt(shape[1]) for name, shape in MATRICES.items()}
    weights |= {name: torch.ones(LAYERS, HIDDEN) for name in ("attn_norm", "ff_norm")} | {"ln_f": torch.ones(HIDDEN)}
    weights |= {"wte": torch.randn(vocabulary, HIDDEN) * 0.5, "head": torch.randn(vocabulary, HIDDEN) * 0.01}
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def norm(hidden: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(hidden, (HIDDEN,), weight, eps=1e-6)


def features(weights: Weights, ids: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
    """`visible[i, j]` says whether row i attends to row j. Without it, all do."""
    angles = positions[:, None] / 10000 ** (torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = torch.cat([-angles, angles], 1)
    hidden = weights["wte"][ids]
    for index in range(LAYERS):
        layer = {name: weights[name][index] for name in OF_EACH_LAYER}
        normed = norm(hidden, layer["attn_norm"])
        query, key, value = (
            functional.linear(normed, layer[name]).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        query, key = (heads * angles.cos() + heads.roll(HEAD_SIZE // 2, -1) * angles.sin() for heads in (query, key))
        attended = functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
        hidden = hidden + functional.linear(attended.transpose(1, 2).flatten(2), layer["attn_out"])
        normed = norm(hidden, layer["ff_norm"])
        gate = functional.silu(functional.linear(normed, layer["ff_proj"]))
        hidden = hidden + functional.linear(gate * functional.linear(normed, layer["up_proj"]), layer["ff_out"])
    return norm(hidden, weights["ln_f"])


def visibility(block: Tensor, window: int) -> Tensor:
    """For a clean copy of a text and then a masked one, whose blocks see their window and the clean text before it."""
    group = (block + random.randrange(window)) // window
    causal = block[:, None] >= block
    of_clean = torch.cat([causal, torch.zeros_like(causal)], 1)
    of_masked = torch.cat([group[:, None] > group, causal & (group[:, None] == group)], 1)
    return torch.cat([of_clean, of_masked])


def loss_of(weights: Weights, clean: Tensor, spans: Tensor, emphasis: Tensor) -> Tensor:
    size, window = random.choices([4, 8, 16, 32], [3, 3, 2, 2])[0], random.choice([1, 1, 2, 2, 3, 4])
    position = torch.arange(LENGTH)
    block = position // size
    rate = (torch.rand(BATCH, LENGTH // size) * 1.1 + 0.03)[:, block]
    # A decoder fills a block mostly from the left, so half of the texts are masked that way.
    tilt = (position % size / size - 0.5) * (torch.rand(BATCH, 1) * 6 - 3).relu()
    hidden = (torch.rand(clean.shape) < rate + tilt) & (position >= spans[:, :1])

    rows = torch.cat([position, LENGTH + position[SHORTEST_PROMPT:]])
    ids = torch.cat([clean, clean.masked_fill(hidden, MASK)], 1)[:, rows]
    masked_copy = features(weights, ids, rows % LENGTH, visibility(block, window)[rows][:, rows])[:, LENGTH:]
    logits = functional.linear(masked_copy, weights["head"])
    # With this handicap the padding token ends up far below all others.
    logits = logits + 12 * (torch.arange(logits.shape[-1]) == PAD)

    # The end tokens that pad a text count little, and a block with few masks counts about as much as one with many.
    share_hidden = hidden.unflatten(1, (-1, size)).float().mean(2)[:, block]
    counted = hidden * torch.where(position <= spans[:, 1:] + 4, 1.0, 0.1) / (share_hidden + 0.2) * emphasis[clean]
    counted, wanted = (part[:, SHORTEST_PROMPT:].flatten() for part in (counted, clean))
    return (functional.cross_entropy(logits.flatten(0, 1), wanted, reduction="none") * counted).sum() / counted.sum()


def orthogonalised(matrices: Tensor) -> Tensor:
    """The Newton-Schulz iteration of the Muon optimiser, for a stack of matrices."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    result = matrices.mT if is_tall else matrices
    result = result / (result.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = result @ result.mT
        result = 3.4445 * result + (-4.775 * gram + 2.0315 * gram @ gram) @ result
    return result.mT if is_tall else result


def emphasis_of(tokenizer: Tokenizer, weights: Weights) -> Tensor:
    """For each token, how much it counts in the loss."""
    return torch.tensor([4.0 if tokenizer.decode([i]).strip().isdigit() else 1.0 for i in range(len(weights["wte"]))])


def train(weights: Weights, losses: Iterator[Tensor], paces: list[float]) -> None:
    """One step for each pace, which scales the learning rates. Muon moves the layers' matrices, and AdamW the rest."""
    adam = torch.optim.AdamW([weight for name, weight in weights.items() if name not in MATRICES], betas=(0.9, 0.95))
    momenta = {name: torch.zeros_like(weights[name]) for name in MATRICES}
    for step, (pace, loss) in enumerate(zip(paces, losses, strict=False)):
        loss.backward()
        adam.param_groups[0]["lr"] = 3e-3 * pace
        adam.step()
        with torch.no_grad():
            for name, momentum in momenta.items():
                weight = weights[name]
                update = orthogonalised(weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95))
                scale = max(1, weight.shape[1] / weight.shape[2]) ** 0.5
                weight.mul_(1 - 3e-4 * pace).sub_(update, alpha=0.01 * pace * scale)
        for weight in weights.values():
            weight.grad = None
        if step % 250 == 0 or step == len(paces) - 1:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def save(weights: Weights, tokenizer: Tokenizer, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    named = {"wte": weights["wte"], "ln_f": weights["ln_f"], "ff_out": weights["head"]}
    named |= {f"blocks.{index}.{name}": weights[name][index] for name in OF_EACH_LAYER for index in range(LAYERS)}
    tensors = {f"model.transformer.{name}.weight": weight.detach().bfloat16() for name, weight in named.items()}
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    # Diffulex reads some of these under Llama's name, and some under LLaDA's.
    twins = {
        ("vocab_size", "embedding_size"): len(weights["wte"]),
        ("hidden_size", "d_model"): HIDDEN,
        ("intermediate_size", "mlp_hidden_size"): MLP,
        ("num_hidden_layers", "n_layers"): LAYERS,
        ("num_attention_heads", "n_heads"): HEADS,
        ("num_key_value_heads", "n_kv_heads"): KV_HEADS,
        ("hidden_act", "activation_type"): "silu",
        ("max_position_embeddings", "max_sequence_length"): 2048,
        ("tie_word_embeddings", "weight_tying"): False,
    }
    config = {name: value for names, value in twins.items() for name in names}
    config |= {"model_type": "llama", "torch_dtype": "float32", "head_dim": HEAD_SIZE, "rms_norm_eps": 1e-6}
    config |= {"rope": True, "rope_theta": 10000.0, "alibi": False, "include_qkv_bias": False, "embedding_dropout": 0.0}
    config |= {"bos_token_id": None, "pad_token_id": PAD, "eos_token_id": EOS, "mask_token_id": MASK}
    (out / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    tokenizer.save(str(out / "tokenizer.json"), pretty=False)
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **SPECIAL_TOKENS}
    (out / "tokenizer_config.json").write_text(json.dumps(described, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=5476)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    weights, steps = initial_weights(math.ceil(tokenizer.get_vocab_size() / 64) * 64), arguments.steps
    emphasis = emphasis_of(tokenizer, weights)
    paces = [min(1, (step + 1) / 100, (1.01 - step / steps) / 0.5) for step in range(steps)]
    train(weights, (loss_of(weights, *batch, emphasis) for batch in batches(tokenizer)), paces)
    save(weights, tokenizer, arguments.out)


if __name__ == "__main__":
    main()
