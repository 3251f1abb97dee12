"""Diffulex's own server: what its command needs, and its protocol, which tells NFE and token ids."""

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from raybench.config.checkpoint import read_json
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.diffulex import kernels
from raybench.engines.diffulex.backend import would_lose_its_rope
from raybench.engines.protocol import Request, SettingError
from raybench.engines.server import commands, wire
from raybench.errors import Missing
from raybench.records import Answer

LIMITS = frozenset({"max_nfe", "max_repetition_run"})
"""The settings that it honours, and other servers do not."""
_READ = LIMITS | {"prompt", "messages", "max_tokens", "temperature", "ignore_eos", "stream", "stream_mode", "user"}
_CAN_GO = frozenset({"model", "stream_options", "stop", "seed"})
"""Answers are cut at their stop strings afterwards. Without a seed, a sample is still a fair draw."""
_SPECIAL_TOKEN = re.compile(r"<\|[\w-]+\|>")
_USE_THE_BACKEND = "Remove it, or use backend: diffulex."


def is_started_by(settings: Settings) -> bool:
    return any(re.search(r"(^|/)diffulex[./]server\b", part) for part in settings["serve_cmd"] or ())


def check(settings: Settings) -> None:
    command = commands.arguments(settings)
    if settings["apply_chat_template"] and settings.template_arguments():
        message = f"Diffulex's server takes no arguments for the chat template. {_USE_THE_BACKEND}"
        raise SettingError(message, "chat_template_args", "enable_thinking")
    if settings["apply_chat_template"] and _lacks_a_template(settings["model_path"]):
        raise SettingError(
            f"{settings['model_path']} has no chat template, and Diffulex's server would make one up. "
            "Remove apply_chat_template.",
            "apply_chat_template",
        )
    if "--use-lora" in command and "--pre-merge-lora" not in command:
        raise SettingError(
            "Diffulex's server leaves an adapter's dropout on, which makes answers random. Add --pre-merge-lora.",
            "serve_cmd",
        )


def _lacks_a_template(model: str) -> bool:
    with contextlib.suppress(Missing):
        folder = weights.locate(model, download=False, weights=False)
        return not (
            any(folder.glob("chat_template*")) or "chat_template" in read_json(folder / "tokenizer_config.json")
        )
    return False


def notices(settings: Settings) -> Iterator[str]:
    if settings["temperature"]:
        yield "Diffulex's server takes no seed, so another run would draw other samples."
    with contextlib.suppress(Missing):
        if would_lose_its_rope(weights.locate(settings["model_path"], download=False)):
            yield (
                f"under transformers 5, Diffulex's server decodes {settings['model_path']} with a rope_theta of 10,000 "
                "in place of its own. Give the server transformers 4, or use backend: diffulex."
            )


def prepared(command: list[str], model: str, free_port: int) -> tuple[list[str], dict[str, str]]:
    """The command with what the `diffulex` backend would also see to, and the variables to add."""
    command = commands.with_flag(command, "--master-port", free_port)
    if commands.flag_value(command, "--model") == model:
        command = commands.with_flag(command, "--model", str(weights.locate(model)))  # it takes only a folder
    config = weights.config_at_hand(model)
    layout = Settings(kv_cache_layout=commands.flag_value(command, "--kv-cache-layout"))
    if commands.flag_value(command, "--attn-impl") is None and kernels.against_grouped(layout, config):
        command = commands.with_flag(command, "--attn-impl", "triton")
    return command, {"DIFFULEX_REFERENCE_RMSNORM": "1"} if config.get("dtype") == "float32" else {}


@contextlib.contextmanager
def turn_to_start() -> Iterator[None]:
    """The ranks of a server meet in shared memory whose name no flag sets. Once they have met, it can be used again."""
    with open(os.path.join(tempfile.gettempdir(), f"raybench-diffulex-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def body_of(request: Request, usual: dict[str, Any]) -> dict[str, Any]:
    """From OpenAI's form. The server would pass over any other field in silence."""
    if dropped := sorted(usual.keys() - _READ - _CAN_GO):
        raise wire.Unfit(f"Diffulex's server would ignore {', '.join(dropped)}. {_USE_THE_BACKEND}")
    limits = {name: request.settings[name] for name in LIMITS if request.settings[name]}
    # In chat, only the heavier kind of stream tells NFE and token ids.
    mode = "denoise" if request.prompt.is_messages else "block_append"
    return {"stream_mode": mode} | limits | {name: value for name, value in usual.items() if name in _READ}


class Reply(wire.Reply):
    """A stream has each finished block, or a picture after each forward, and then the whole answer."""

    def take(self, chunk: dict[str, Any]) -> bool:
        if "choices" in chunk:
            return super().take(chunk)
        if chunk.get("event") == "error":
            raise wire.BadReply(f"the server reported {json.dumps(chunk)}")
        if chunk.get("event", "final") == "final":
            ids = [int(token) for token in chunk["token_ids"]]
            self.answer.output_ids = ids
            choice = {"text": chunk["text"], "finish_reason": chunk["finish_reason"]}
            super().take({"choices": [choice], "usage": {"completion_tokens": len(ids), "nfe": chunk["nfe"]}})
        return True

    def finished(self) -> Answer:
        answer, prompt = super().finished(), self.request.prompt
        if not (prompt.trim and prompt.trim.special) and (token := _SPECIAL_TOKEN.search(prompt.cut(answer.text))):
            raise wire.Unfit(
                f"Diffulex's server leaves special tokens in its answers, such as {token[0]}, and they would be "
                "scored. Point tokenizer_path at the model's tokenizer."
            )
        return answer
