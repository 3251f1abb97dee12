"""What the settings of accuracy and performance cases imply for the others."""

from raybench.config import targets
from raybench.config.settings import Settings
from raybench.engines.protocol import SettingError

_CONVENTIONS = {"ignore_eos": True, "temperature": 0.0, "timing_rounds": 1}


def resolve(settings: Settings) -> None:
    if complaint := targets.half_a_target(settings):
        raise SettingError(complaint, *targets.TARGET)
    if settings["max_out_len"] is not None:
        settings["max_tokens"] = settings["max_out_len"]
    if targets.is_performance(settings):
        settings["timing"] = True
        for name, value in _CONVENTIONS.items():
            settings.setdefault(name, value)
