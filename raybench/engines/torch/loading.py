"""Builds the engine that a checkpoint calls for."""

from raybench.config.fields import DEFAULTS
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.protocol import Request, Seat
from raybench.engines.torch.checkpoint import Checkpoint
from raybench.engines.torch.config import is_masked_lm
from raybench.engines.torch.devices import Accelerator
from raybench.engines.torch.encoders import load_encoder
from raybench.engines.torch.engine import TorchEngine
from raybench.engines.torch.problems import Continuation, DecoderProblem, Infill, Problem
from raybench.engines.torch.rules import TorchOptions
from raybench.engines.torch.scoring import Scorer
from raybench.engines.torch.states import Model
from raybench.engines.torch.tokenizer import Tokenizer
from raybench.errors import ConfigError


def load(settings: Settings, options: TorchOptions, seat: Seat) -> TorchEngine:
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

    def pose(request: Request) -> Problem:
        kind = DecoderProblem if not masked_lm else Infill if request.prompt.hide else Continuation
        return kind(request, tokenizer, max_length)

    max_length = model.max_length  # so that `pose` does not keep the model alive
    return TorchEngine(model, Scorer(model, tokenizer), pose, accelerator, settings)


def _model(checkpoint: Checkpoint, model_name: str, masked_lm: bool) -> Model:
    if not masked_lm:
        from raybench.engines.torch.decoders import Decoder

        return Decoder(checkpoint, model_name)
    if model_name != DEFAULTS["model_name"]:
        # The planner has merged cases by that family's quirks.
        raise ConfigError(f"{checkpoint.folder} is a masked LM, not a {model_name} model. Remove model_name.")
    return load_encoder(checkpoint)
