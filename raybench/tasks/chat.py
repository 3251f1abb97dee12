"""A model's chat template as the function that lm-eval calls."""

import json
from collections.abc import Callable
from typing import Any

from raybench.tasks.protocol import TaskError, TaskMissing

Template = Callable[..., str]


def as_messages(messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
    return json.dumps(messages, ensure_ascii=False)


def template_of(model: str) -> Template:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        try:
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except ValueError:
            # A checkpoint that asks to run its own code: the template is plain data and needs none of it.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise TaskMissing(
            f"the chat template needs the tokenizer of {model} on this machine ({str(error).splitlines()[0]}). "
            "Point tokenizer_path at a copy of it.",
            "apply_chat_template",
        ) from None
    if not tokenizer.chat_template:
        raise TaskError(
            f"the tokenizer of {model} has no chat template. Remove apply_chat_template, or set tokenizer_path.",
            "apply_chat_template",
        )

    def render(messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        text: str = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return text

    return render
