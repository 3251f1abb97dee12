"""What a backend provides: facts for the planner, and an engine for an actor."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from raybench.config import fields, secrets
from raybench.config.settings import Settings
from raybench.errors import ConfigError, suggest
from raybench.records import Answer, Prompt

Device = Literal["cpu", "gpu", "npu"]
UNSEEN = "unseen"
"""In place of a fingerprint, for weights that raybench cannot look at."""


class SettingError(ConfigError):
    """A backend cannot run a case. The planner adds the place where `names` were written."""

    def __init__(self, message: str, *names: str) -> None:
        super().__init__(message)
        self.names = names


class Options(BaseModel):
    """Base of a backend's `backend_args`."""

    model_config = ConfigDict(extra="forbid", frozen=True)


@dataclass(frozen=True)
class Identity:
    """All that determines an answer besides the settings and the prompt."""

    version: str
    weights: str
    former_weights: str | None = field(default=None, compare=False)
    """What earlier releases had in place of `weights`, if that differs. raybench fills it in."""

    @property
    def is_blind(self) -> bool:
        return self.weights == UNSEEN


@dataclass(frozen=True)
class Seat:
    """What an engine was allotted. It addresses its devices as 0 to `devices - 1`."""

    device: Device = "cpu"
    devices: int = 1
    share: float = 1.0
    port: int = 0
    """Free on loopback when the engine starts."""
    name: str = "raybench"
    """Unique to this start, for shared memory and log files."""


@dataclass(slots=True)
class Request:
    id: int
    prompt: Prompt
    settings: Settings
    """The whole case. It differs from the engine's start settings only in live and per-request fields."""
    seed: int = 0
    """For a temperature above 0, and for `block.random`: the same for this prompt, repeat and `seed` in every run."""
    rule_source: str | None = None
    """The text of the file that `accept_rule` names, as it was when the sweep was planned."""
    wants_account: bool = False
    """Asks for `Answer.account`, by which `--verify` tells rounding from a fault. An engine may ignore it."""


@dataclass(frozen=True)
class Audit:
    """What an engine found when it checked its shared decoding against the plain kind."""

    requests: int
    """How many requests ran both ways."""
    rounding: int = 0
    """How many of them parted at a decision that was within the dtype's precision."""
    fallback: str | None = None
    """Why the engine has stopped sharing, if it has."""


@dataclass
class Stats:
    forwards: int | None = None
    """Forwards run for single sequences since the start. Below the sum of NFE if requests shared some."""
    peak_memory_bytes: int | None = None
    """Since the last `reset`."""
    notes: list[str] = field(default_factory=list)
    """Doubts about the timings since the last `reset`."""
    rows_asked: int | None = None
    """Token positions that the answers so far would have put through the model, each decoded alone."""
    rows_run: int | None = None
    """Token positions that did go through the model since the start."""
    audit: Audit | None = None


class Route(NamedTuple):
    """Which of a backend's ways of decoding a case takes."""

    way: str
    reason: str


class Engine(ABC):
    """One loaded model. One thread makes every call but `check`. After an exception the process is replaced."""

    @abstractmethod
    def submit(self, request: Request) -> None:
        """Take a request. One that cannot be served comes back from `step` as an answer with an error."""

    @abstractmethod
    def step(self) -> list[Answer]:
        """Do a little work, and return the requests that finished. Called only while some are unanswered."""

    @abstractmethod
    def close(self) -> None:
        """Free the model and end any child process."""

    def check(self) -> None:
        """Raise if the engine is beyond use. Called from another thread, also while `step` blocks."""
        return None

    def reset(self) -> None:
        """Forget caches and peaks before a timed round. Called only while the engine is idle."""
        return None

    def stats(self) -> Stats:
        return Stats()

    def package_versions(self) -> dict[str, str]:
        """Those of the packages that it runs in other processes, for the run's record."""
        return {}


class Backend(ABC):
    """A kind of engine. The driver imports it, so heavy imports belong inside `start`.

    The defaults claim nothing: every engine field needs a restart, and no two values are equivalent.
    """

    name: ClassVar[str]
    options_type: ClassVar[type[Options]] = Options
    honours: ClassVar[frozenset[str]] = fields.PER_REQUEST - {"top_p"}
    """The fields that it implements. Any other that could change an answer is refused."""
    loads_weights: ClassVar[bool] = True
    """Whether `model_path` names a folder or a hub id that its engines need on their node."""
    decodes_checkpoints: ClassVar[bool] = False
    """Whether `model_name`, `mask_token_id` and the like must fit the checkpoint, which `plan` then checks."""
    infills: ClassVar[bool] = False
    takes_text: ClassVar[bool] = False
    """Whether its engines apply the chat template and stop at `Prompt.until`, which then enters the generation key."""
    is_simulated: ClassVar[bool] = False
    """Whether its answers are made up. Its rows say so, and it needs no real device."""

    def __init__(self, version: str | None = None) -> None:
        self.version = version
        """The `Identity.version` that will run, where that may differ from this machine's."""

    @abstractmethod
    def identify(self, settings: Settings, *, download: bool) -> Identity:
        """Fingerprint what would run here, or raise `Missing`."""

    @abstractmethod
    def start(self, settings: Settings, seat: Seat) -> Engine:
        """Load the model. This runs in the actor."""

    def check(self, settings: Settings) -> None:
        """Raise `SettingError` for a case that cannot run. Needs no weights, and is called for every case."""
        for name, value in settings.items():
            if name in self.honours or name in _ALWAYS_FINE or value == fields.DEFAULTS.get(name):
                continue
            if name.partition(".")[0] not in self.honours | {"task_args", "backend_args"}:
                raise SettingError(
                    f"the {self.name} backend cannot honour {name}={value!r}. Remove it, or use another backend.", name
                )

    def lacks(self) -> str | None:
        """What must be installed here before an engine can start, as a message with the fix."""
        return None

    def check_device(self, device: Device) -> None:
        """Raise `ConfigError` if engines cannot run on this kind of device. Called where they would run."""
        return None

    def notices(self, settings: Settings) -> Iterable[str]:
        """What the user should know about a case. Equal notices are shown once."""
        return ()

    def hazard(self, settings: Settings) -> str | None:
        """A notice of what in a case is apt to ruin its answers. A run names it again if they are ruined."""
        return None

    def live_fields(self, settings: Settings) -> frozenset[str]:
        """The engine fields that may differ between the requests of one engine."""
        return frozenset()

    def neutral_fields(self) -> frozenset[str]:
        """The fields that can never change an answer."""
        return (fields.CAPACITY | fields.KERNELS) - self.honours

    def simplify(self, settings: Settings) -> dict[str, Any]:
        """One stand-in value for each field with equivalent values; None where the field has no effect at all."""
        return {}

    def explain(self, name: str, settings: Settings) -> str | None:
        """Why different values of a field can give the same answers."""
        return None

    def devices(self, settings: Settings) -> int:
        """How many devices one engine holds."""
        return int(settings["tensor_parallel_size"] * settings["data_parallel_size"])

    def max_engines(self, settings: Settings) -> int | None:
        """A limit on engines of this config at one time, if there is one."""
        return 1 if self.service_address(settings) else None

    def service_address(self, settings: Settings) -> str | None:
        """The running service that its engine would use. Engines take turns at one address."""
        return None

    def files_key(self, settings: Settings) -> str | None:
        """A fingerprint of further files that its engine reads. If it changes, the samples are generated again."""
        return None

    def program(self, settings: Settings) -> dict[str, str] | None:
        """The versions of the other program that its engine starts, if seen. An upgrade generates samples again."""
        return None

    def keeps_special_tokens(self, settings: Settings) -> bool:
        """Whether its answers can have the tokenizer's special tokens, which are then taken out for scoring."""
        return self.loads_weights

    def capacity(self, settings: Settings) -> int:
        """How many requests keep one engine busy."""
        return int(settings["max_num_reqs"] * settings["data_parallel_size"])

    def with_less_memory(self, settings: Settings, error: str, *, had_started: bool) -> dict[str, Any]:
        """The changes with which to start an engine again after it ran out of memory. Empty if none would help."""
        fewer = {"max_num_reqs": max(settings["max_num_reqs"] // 2, 1)}
        return fewer if self.capacity(Settings(settings | fewer)) < self.capacity(settings) else {}

    def route(self, settings: Settings) -> Route | None:
        """For `plan`, if the backend has several ways of decoding."""
        return None

    def version_for(self, settings: Settings, version: str) -> str:
        """As much of `Identity.version` as bears on this case's answers. It enters the key of its samples."""
        return version

    def shared_documents(self, settings: Settings) -> int:
        """How many documents, each with all its cases, keep one engine busy. 0 if its cases share no work."""
        return 0

    def without_sharing(self, settings: Settings) -> Settings:
        """The settings under which a case shares no work with another, for `--verify` and `--no-shortcuts`."""
        return settings

    @classmethod
    def options(cls, settings: Settings) -> Any:
        """The checked `backend_args`."""
        try:
            return cls.options_type(**secrets.reveal(settings.family("backend_args")))
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            known = cls.options_type.model_fields
            if name in known:
                message = f"backend_args.{name} is {problem['input']!r}: {problem['msg']}."
                message = secrets.scrub(message, secrets.found_in(settings))
            else:
                hint = suggest(name, known) if known else "It takes none."
                message = f"the {cls.name} backend has no option {name!r}. {hint}"
            raise SettingError(message, f"backend_args.{name}") from None


_ALWAYS_FINE = (
    fields.CAPACITY | fields.KERNELS | (fields.EVAL - fields.PER_REQUEST) | {"backend", "model_path", "tokenizer_path"}
)


def too_long(request_id: int, tokens: int, limit: int) -> Answer:
    message = (
        f"prompt too long: {tokens} tokens leave no room within the limit of {limit}. "
        "Raise max_model_len, or use fewer few-shot examples."
    )
    return Answer(request_id=request_id, input_tokens=tokens, error=message, permanent=True)
