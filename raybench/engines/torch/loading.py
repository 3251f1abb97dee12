"""Builds the engine that a checkpoint calls for."""

import torch
import transformers

from raybench.config.checkpoint import is_masked_lm
from raybench.config.fields import DEFAULTS
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.decoding.decoder import Decoder
from raybench.engines.decoding.policy import Conventions
from raybench.engines.decoding.replica import Limits
from raybench.engines.decoding.rounding import tolerance_for
from raybench.engines.protocol import Seat
from raybench.engines.torch.block_model import BlockModel
from raybench.engines.torch.checkpoint import Checkpoint
from raybench.engines.torch.devices import Accelerator
from raybench.engines.torch.encoders import Encoder
from raybench.engines.torch.engine import TorchEngine
from raybench.engines.torch.executor import Network, TorchExecutor
from raybench.engines.torch.options import TorchOptions
from raybench.engines.torch.problems import DecoderProblems, MaskedProblems
from raybench.engines.torch.tokenizer import Tokenizer
from raybench.errors import ConfigError

# A CPU is no faster per token in larger batches, and longer steps would hold answers back.
_CPU_BATCH_ROWS = 1024


def load(settings: Settings, options: TorchOptions, seat: Seat) -> TorchEngine:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    accelerator = Accelerator(seat)
    folder = weights.locate(settings["model_path"])
    adapter = weights.locate(settings["lora_path"]) if settings["use_lora"] else None
    checkpoint = Checkpoint(folder, accelerator.device, adapter)
    tokenizer = Tokenizer(
        weights.locate(settings["tokenizer_path"], weights=False) if settings["tokenizer_path"] else folder,
        checkpoint.config,
        settings["mask_token_id"],
        trust_remote_code=options.trust_remote_code,
    )
    masked_lm = is_masked_lm(checkpoint.config)
    model = _model(checkpoint, settings["model_name"], masked_lm)
    checkpoint.finish()
    if tokenizer.mask >= model.vocab_size:
        raise ConfigError(
            f"mask_token_id is {tokenizer.mask}, but {folder} has only {model.vocab_size} tokens. "
            "Set it to the id of the model's mask token."
        )
    executor = TorchExecutor(model, tokenizer, accelerator.device, _limits(settings, options, model, accelerator))
    conventions = Conventions(tokenizer.mask, tokenizer.eos, tolerance_for(torch.finfo(checkpoint.dtype).eps))
    problems = (MaskedProblems if masked_lm else DecoderProblems)(tokenizer, conventions, model.max_length)
    return TorchEngine(Decoder(executor), problems, accelerator)


def _limits(settings: Settings, options: TorchOptions, model: Network, accelerator: Accelerator) -> Limits:
    batch_rows, row_bytes = settings["max_num_batched_tokens"], max(model.cache_bytes, 1)
    if settings["num_pages"] > 0:
        cache_rows = settings["num_pages"] * settings["page_size"]
    else:
        cache_rows = accelerator.cache_bytes(settings["gpu_memory_utilization"]) // row_bytes
    return Limits(
        batch_nodes=settings["max_num_reqs"],
        batch_rows=min(batch_rows, _CPU_BATCH_ROWS) if accelerator.device.type == "cpu" else batch_rows,
        spare_rows=cache_rows / 2 if options.share_memory_mb is None else options.share_memory_mb * 2**20 / row_bytes,
        cache_rows=cache_rows,
    )


def _model(checkpoint: Checkpoint, model_name: str, masked_lm: bool) -> Network:
    if not masked_lm:
        return BlockModel(checkpoint, model_name)
    if model_name != DEFAULTS["model_name"]:
        # The planner has merged cases by that family's quirks.
        raise ConfigError(f"{checkpoint.folder} is a masked LM, not a {model_name} model. Remove model_name.")
    return Encoder(checkpoint)
