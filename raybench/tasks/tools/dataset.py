"""Tool selection as a torch dataset, for training and scoring encoders."""

import os
import random
from pathlib import Path

import torch
from torch.utils.data import Dataset
from transformers import AutoTokenizer

from raybench.config import fields, schema
from raybench.errors import ConfigError, suggest
from raybench.tasks.tools.tool_set import ToolSet

_STAGES = ("train", "val", "validation", "test")
_LENGTH = 128


class MixedDataset(Dataset):
    """One item for each sample of `anno_file`, in the layout of ZeroToolBERT's class of this name.

    Every item has `inst_ids`, `inst_mask`, `tool_ids` and `tool_mask`: token ids and attention masks of length 128.
    In the `train` stage the tool is one correct tool, picked anew each time. In `val` and `test` there are
    `tool_capacity` candidates, the same for a given `seed`, and `correct_tool_mask` marks the correct ones.
    """

    def __init__(
        self, bert_model: str, stage: str, anno_file: str | os.PathLike[str], tool_capacity: int, seed: int
    ) -> None:
        if stage not in _STAGES:
            raise ConfigError(f"MixedDataset: unknown stage {stage!r}. {suggest(stage, _STAGES)}")
        self.stage = stage
        self.tool_capacity: int = fields.checked(schema.Count, tool_capacity, "tool_capacity", "MixedDataset")
        self.seed: int = fields.checked(int, seed, "seed", "MixedDataset")
        self._tool_set = ToolSet.read(Path(os.path.expanduser(anno_file)))
        self._tool_set.check_capacity(self.tool_capacity)
        tokenizer = AutoTokenizer.from_pretrained(bert_model)

        def encode(texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
            encoded = tokenizer(texts, max_length=_LENGTH, padding="max_length", truncation=True, return_tensors="np")
            return torch.from_numpy(encoded["input_ids"]).long(), torch.from_numpy(encoded["attention_mask"]).long()

        self._inst_ids, self._inst_mask = encode(self._tool_set.instructions)
        self._tool_ids, self._tool_mask = encode(self._tool_set.descriptions)

    def __len__(self) -> int:
        return len(self._inst_ids)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        correct = self._tool_set.correct[index]
        item = {"inst_ids": self._inst_ids[index].clone(), "inst_mask": self._inst_mask[index].clone()}
        if self.stage == "train":
            # The system's generator leaves the global one alone, and forked loader workers do not share its state.
            tool = random.SystemRandom().choice(correct)
            return item | {"tool_ids": self._tool_ids[tool].clone(), "tool_mask": self._tool_mask[tool].clone()}
        offered = self._tool_set.candidates(index, self.tool_capacity, self.seed)
        rows = torch.tensor(offered)
        return item | {
            "tool_ids": self._tool_ids.index_select(0, rows),
            "tool_mask": self._tool_mask.index_select(0, rows),
            "correct_tool_mask": torch.tensor([tool in correct for tool in offered]),
        }
