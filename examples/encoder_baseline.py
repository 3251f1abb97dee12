"""An encoder baseline for tool selection: rank each sample's candidates by the cosine of their embeddings.

python examples/encoder_baseline.py tools.json --capacity 4 8 16 --out encoder.csv
raybench report results/tool_selection --points encoder.csv --out report.html
"""

import argparse
import csv
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Subset
from transformers import AutoModel

from raybench.tasks import MixedDataset


def embed(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    longest = int(mask.sum(1).max())
    ids, mask = ids[:, :longest], mask[:, :longest]
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return functional.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=-1)


def fine_tune(model: torch.nn.Module, data: MixedDataset, epochs: int) -> None:
    """Each instruction should be nearer to its own tool than to the other tools of its batch."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    model.train()
    for _ in range(epochs):
        for batch in DataLoader(data, batch_size=32, shuffle=True):
            instructions = embed(model, batch["inst_ids"], batch["inst_mask"])
            tools = embed(model, batch["tool_ids"], batch["tool_mask"])
            same = (batch["tool_ids"][:, None] == batch["tool_ids"]).all(-1).float()
            functional.cross_entropy(20 * instructions @ tools.T, same / same.sum(1, keepdim=True)).backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()


@torch.no_grad()
def evaluate(model: torch.nn.Module, items: Iterable[dict[str, Tensor]]) -> dict[str, float]:
    """`hits` counts top candidates that are correct. `accuracy` is the task's: that candidate is the whole answer."""
    known: dict[bytes, Tensor] = {}
    hits = exact = samples = 0
    for item in items:
        keys = [ids.numpy().tobytes() for ids in item["tool_ids"]]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            vectors = embed(model, item["tool_ids"][new], item["tool_mask"][new])
            known.update(zip((keys[row] for row in new), vectors, strict=True))
        instruction = embed(model, item["inst_ids"][None], item["inst_mask"][None])[0]
        hit = bool(item["correct_tool_mask"][(torch.stack([known[key] for key in keys]) @ instruction).argmax()])
        hits, exact, samples = hits + hit, exact + (hit and int(item["correct_tool_mask"].sum()) == 1), samples + 1
    return {"accuracy": exact / samples, "hits": hits, "samples": samples}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="the tools and the samples to score")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--capacity", type=int, nargs="+", default=[16])
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--limit", type=int, help="score only the first samples")
    parser.add_argument("--train", metavar="FILE", help="fine-tune on this file first")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--out", default="encoder.csv")
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    model = AutoModel.from_pretrained(options.model).eval()
    if options.train:
        data = MixedDataset(options.model, "train", options.train, max(options.capacity), options.seed)
        fine_tune(model, data, options.epochs)
    rows = []
    for capacity in options.capacity:
        data = MixedDataset(options.model, "test", options.file, capacity, options.seed)
        scores = evaluate(model, Subset(data, range(len(data))[: options.limit]))
        name = f"{options.model.split('/')[-1]}, {capacity} candidates"
        rows.append({"method": name, "task": "tool_selection", "tool_capacity": capacity, **scores})
        print(f"{name}: the top candidate is correct for {scores['hits']} of {scores['samples']}")
    with open(options.out, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
