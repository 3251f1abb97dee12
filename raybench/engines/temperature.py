"""What a temperature does to the acceptance of tokens in Diffulex's samplers, and in the walks that follow them."""

from raybench.config.settings import Settings


def hazard(settings: Settings) -> str | None:
    if not 0 < settings["temperature"] < 1 or settings["accept_rule"] == "top_k":
        return None
    return (
        "Diffulex's samplers take confidences after the temperature, so one below 1 lets through tokens that "
        "accept_threshold would hold back, and a low one nearly all. Scores can collapse. Use temperature 0 or 1, "
        "or raise the threshold."
    )
