"""What the settings of accuracy and performance cases imply for the others."""

from raybench.config import targets
from raybench.config.settings import Settings
from raybench.engines.protocol import SettingError

_FIXED_LENGTH = {"ignore_eos": True, "temperature": 0.0}
_OWN_LENGTHS = (
    "batch_size, num_prompts and request_rate time a case and change no answer, so each ends at its EOS. For answers "
    "of a fixed length, set case_type: performance or max_out_len."
)


def resolve(settings: Settings) -> list[str]:
    """Returns notices."""
    if complaint := targets.half_a_target(settings):
        raise SettingError(complaint, *targets.TARGET)
    if settings["max_out_len"] is not None:
        settings["max_tokens"] = settings["max_out_len"]
    if not targets.is_performance(settings):
        return []
    settings["timing"] = True
    settings.setdefault("timing_rounds", 1)
    if settings["case_type"] is None and settings["max_out_len"] is None:
        return [] if "ignore_eos" in settings else [_OWN_LENGTHS]
    for name, value in _FIXED_LENGTH.items():
        settings.setdefault(name, value)
    return []
