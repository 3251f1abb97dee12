"""A model's chat template as the function that lm-eval calls."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from raybench.config.checkpoint import read_json
from raybench.config.settings import Settings
from raybench.config.tokenizer_files import named_tokens
from raybench.tasks.protocol import TaskError, TaskMissing


class Template:
    """With no tokenizer it leaves the messages as JSON, for a server that applies its own template."""

    def __init__(self, folder: str | None, settings: Settings) -> None:
        self.notices: dict[str, None] = {}
        self._tokenizer = _tokenizer_of(folder) if folder else None
        self._folder = folder
        self._arguments = settings.template_arguments()

    def __call__(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        if self._tokenizer is None:
            return json.dumps(messages, ensure_ascii=False)
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        options |= {"tokenize": False, **self._arguments}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except jinja2.TemplateError as error:
            rest = [message for message in messages if message["role"] != "system"]
            text = str(self._tokenizer.apply_chat_template(rest, **options))
            notice = (
                f"the chat template of {self._folder} refuses a system message ({error}). As in lm-eval, prompts "
                "go without system_instruction and the task's description."
            )
            self.notices[notice] = None
            return text


@cache
def _tokenizer_of(folder: str) -> Any:
    from transformers import AutoTokenizer

    if not any(Path(folder).glob("tokenizer*")):
        raise TaskMissing(
            f"the chat template needs the tokenizer of {folder} on this machine. Point tokenizer_path at a copy of it.",
            "apply_chat_template",
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        tokenizer = _template_alone(Path(folder))
    if not tokenizer.chat_template:
        raise TaskError(
            f"the tokenizer of {folder} has no chat template. Remove apply_chat_template, or set tokenizer_path.",
            "apply_chat_template",
        )
    return tokenizer


def _template_alone(folder: Path) -> Any:
    """For a tokenizer that needs the checkpoint's own code. A template is plain data, and needs no vocabulary."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    file = folder / "chat_template.jinja"
    template = (
        file.read_text("utf-8") if file.is_file() else read_json(folder / "tokenizer_config.json").get("chat_template")
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), chat_template=template, **named_tokens(folder)
    )
