"""The torch engine: requests become walks, and finished walks become answers."""

from raybench.engines.decoding.decoder import Decoder
from raybench.engines.decoding.walk import Outcome
from raybench.engines.protocol import Engine, Request, Stats
from raybench.engines.torch.devices import Accelerator
from raybench.engines.torch.problems import Problems
from raybench.records import Answer


class TorchEngine(Engine):
    def __init__(self, decoder: Decoder, problems: Problems, accelerator: Accelerator) -> None:
        self._decoder = decoder
        self._problems = problems
        self._accelerator = accelerator
        self._refused: list[Answer] = []

    def submit(self, request: Request) -> None:
        walk = self._problems.pose(request)
        if isinstance(walk, Answer):
            self._refused.append(walk)
        else:
            self._decoder.submit(walk)

    def step(self) -> list[Answer]:
        answers, self._refused = self._refused, []
        for walk, outcome in self._decoder.step():
            if isinstance(outcome, Outcome):
                answers.append(self._problems.answer(walk, outcome))
            else:
                answers.append(Answer(request_id=walk.request.id, error=str(outcome)))
        return answers

    def close(self) -> None:
        # Not `del`: closing twice is allowed.
        vars(self).pop("_decoder", None)
        self._accelerator.release()

    def reset(self) -> None:
        self._accelerator.reset_peak()

    def stats(self) -> Stats:
        return Stats(
            forwards=self._decoder.forwards,
            peak_memory_bytes=self._accelerator.peak_bytes(),
            rows_asked=self._decoder.rows_asked,
            rows_run=self._decoder.rows_run,
        )
