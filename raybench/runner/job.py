"""A job: the generations of some equivalent cases."""

from dataclasses import dataclass
from typing import Protocol

from raybench.config.settings import Settings
from raybench.engines.protocol import Identity, Request
from raybench.keys import int_key
from raybench.planner.case import Case
from raybench.records import Answer, Prompt
from raybench.runner.host import Origin
from raybench.runner.timing import Measurement


@dataclass(slots=True, eq=False)
class Job:
    key: str
    case: Case
    """The case whose settings run."""
    identity: Identity
    settings: Settings
    """What engines and requests get."""

    @property
    def is_timed(self) -> bool:
        return bool(self.case.settings["timing"])

    def request(self, request_id: int, prompt: Prompt) -> Request:
        settings = self.settings
        return Request(
            request_id, prompt, settings, int_key(settings["seed"], prompt.key) if settings["temperature"] else 0
        )


class Listener(Protocol):
    """Where the fleet's results go."""

    def answered(self, job: Job, prompt: Prompt, answer: Answer, origin: Origin | None) -> None: ...

    def measured(self, job: Job, prompts: dict[int, Prompt], measurement: Measurement, origin: Origin | None) -> None:
        """`prompts` has the prompt of each request id."""

    def failed(self, jobs: list[Job], error: str) -> None: ...


def headline(error: str) -> str:
    """The line of a traceback that says what went wrong."""
    lines = error.strip().splitlines() or ["no message"]
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames and error.startswith("Traceback") else lines
    return next((line for line in after if not line.startswith(" ")), lines[-1])
