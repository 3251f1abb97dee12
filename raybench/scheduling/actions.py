"""What the scheduler asks its caller to do."""

from typing import Any, NamedTuple

from raybench.scheduling.backlog import Unit
from raybench.scheduling.workload import EngineState


class Start(NamedTuple):
    engine: EngineState


class Send(NamedTuple):
    engine: EngineState
    units: list[Unit]


class Stop(NamedTuple):
    engine: EngineState


class GiveUp(NamedTuple):
    """These units are out of retries. Their jobs go on."""

    units: list[Unit]
    error: str


class Fail(NamedTuple):
    """Nothing more of these jobs will run."""

    jobs: list[Any]
    error: str


class SetAside(NamedTuple):
    """No more engines start on this node."""

    node: str
    error: str


Action = Start | Send | Stop | GiveUp | Fail | SetAside
