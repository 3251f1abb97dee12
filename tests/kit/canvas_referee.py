"""The algorithms of docs/baselines.md, stated plainly for one request. It shares nothing with raybench's decoder."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch.nn import functional

_LLADA_NAMES = {
    "model.transformer.wte": "model.embed_tokens",
    "model.transformer.ln_f": "model.norm",
    "model.transformer.ff_out": "lm_head",
    "model.transformer.blocks": "model.layers",
    "attn_out": "o_proj",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "gate_proj",
    ".ff_out": ".down_proj",
}


class Decoded(NamedTuple):
    output_ids: list[int]
    nfe: int
    rows: int


class Referee:
    def __init__(self, folder, tokenizer_size):
        self.config = json.loads((folder / "config.json").read_text())
        self.mask, self.eos = self.config["mask_token_id"], self.config["eos_token_id"]
        self.distinct = {}
        """The rows of each distinct forward so far."""
        self._tokenizer_size = tokenizer_size
        self._weights = {}
        for name, value in load_file(folder / "model.safetensors").items():
            for old, new in (*_LLADA_NAMES.items(), ("self_attn.", ""), ("mlp.", "")):
                name = name.replace(old, new)
            self._weights[name] = value.float()

    def forward(self, canvas, start, end, cache):
        """Logits of positions start to end, and every layer's keys and values. `cache` serves the other positions."""
        weights, size = self._weights, self.config["head_dim"]
        angles = torch.arange(start, end)[:, None] / self.config["rope_theta"] ** (torch.arange(0, size, 2) / size)
        angles = torch.cat([-angles, angles], 1)

        def norm(x, name):
            return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], self.config["rms_norm_eps"])

        def linear(x, name):
            return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        x, kept = weights["model.embed_tokens.weight"][canvas[start:end]], []
        for index in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{index}."
            h = norm(x, at + "input_layernorm")
            q, k, v = (linear(h, f"{at}{part}_proj").unflatten(1, (-1, size)).transpose(0, 1) for part in "qkv")
            q, k = (y * angles.cos() + y.roll(size // 2, -1) * angles.sin() for y in (q, k))
            if cache:
                pairs = zip(cache[index], (k, v), strict=True)
                k, v = (torch.cat([old[:, :start], new, old[:, end:]], 1) for old, new in pairs)
            kept.append((k, v))
            attended = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
            x = x + linear(attended.transpose(0, 1).flatten(1), at + "o_proj")
            h = norm(x, at + "post_attention_layernorm")
            x = x + linear(functional.silu(linear(h, at + "gate_proj")) * linear(h, at + "up_proj"), at + "down_proj")
        logits = linear(norm(x, "model.norm"), "lm_head")
        logits[:, self.mask] = logits[:, self._tokenizer_size :] = -torch.inf
        return logits, kept

    def decode(self, prompt, case, rule=None):
        """`rule` gives the indices of the masks to fill, and the places in the answer to hide again."""
        is_dream, strategy = case["model_name"] == "dream", case["decoding_strategy"]
        length, block, first = case["max_tokens"], case["block_size"], len(prompt)
        canvas, nfe, rows = prompt + [self.mask] * length, 0, 0
        for low in range(first, first + length, block):
            step, cache = 0, None
            while masks := [p for p in range(low, low + block) if canvas[p] == self.mask]:
                is_whole = strategy == "full" or step == 0
                start = 0 if is_whole else low
                end = low + block if strategy == "dual_cache" and not is_whole else len(canvas)
                logits, kept = self.forward(canvas, start, end, None if is_whole else cache)
                cache = kept if is_whole else cache
                self.distinct[tuple(canvas), start, end] = end - start
                nfe, rows = nfe + 1, rows + end - start
                chances = _nucleus(logits[[p - start - is_dream for p in masks]], case.get("top_p")).softmax(1)
                top, tokens = chances.topk(2)
                sureness = {"confidence": top[:, 0], "margin": top[:, 0] - top[:, 1]}
                sureness["entropy"] = -torch.special.entr(chances).sum(1)
                order = sureness[case.get("rule_args.by", "confidence")].argsort(descending=True, stable=True).tolist()
                if is_dream and strategy != "full" and step == 0:
                    chosen = [0]
                elif rule:
                    places, open_places = range(low - first, low - first + block), [p - first for p in masks]
                    chosen, hidden = rule(nfe, places, open_places, tokens[:, 0].tolist(), top[:, 0].tolist())
                    for place in hidden:
                        canvas[first + place] = self.mask
                elif case.get("accept_rule") == "schedule":
                    steps = case.get("rule_args.steps", length) // (length // block)
                    chosen = order[: quota(is_dream, step, steps, len(masks), block)]
                else:
                    chosen = [i for i in order if i == order[0] or top[i, 0] >= case["accept_threshold"]]
                for i in chosen:
                    canvas[masks[i]] = int(tokens[i, 0])
                step += 1
        answer = canvas[first:]
        has_end = self.eos in answer and not case.get("ignore_eos")
        return Decoded(answer[: answer.index(self.eos)] if has_end else answer, nfe, rows)


def quota(is_dream, step, steps, left, block):
    if not is_dream:
        return block // steps + (step < block % steps)
    times = torch.linspace(1, 0.001, steps + 1)
    return left if step >= steps - 1 else int(torch.tensor(float(left)) * (1 - times[step + 1] / times[step]))


def _nucleus(logits, top_p):
    if top_p is None:
        return logits
    ordered, order = logits.softmax(1).sort(1, descending=True)
    beyond = ordered.cumsum(1) - ordered > top_p
    return logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
