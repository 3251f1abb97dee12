"""Decodes the cases of a document together: each distinct state runs once, and the distinct states run in batches."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from raybench.config.settings import Settings
from raybench.engines.protocol import Engine, Request, Stats
from raybench.engines.torch.devices import Accelerator
from raybench.engines.torch.memory import Memory
from raybench.engines.torch.problems import Problem
from raybench.engines.torch.rules import Rules, TorchOptions
from raybench.engines.torch.runs import Run
from raybench.engines.torch.scoring import Scorer
from raybench.engines.torch.states import Model, Result, State
from raybench.records import Answer

# A CPU is no faster per token in larger batches, and longer steps would hold answers back.
_CPU_BATCH_TOKENS = 1024


@dataclass(eq=False, slots=True)
class _Document:
    problem: Problem
    shares: bool
    jobs: "list[_Job]" = field(default_factory=list)


@dataclass(slots=True)
class _Job:
    request: Request
    run: Run
    document: _Document
    generator: torch.Generator | None
    """None at temperature 0."""


class TorchEngine(Engine):
    def __init__(
        self,
        model: Model,
        scorer: Scorer,
        pose: Callable[[Request], Problem],
        accelerator: Accelerator,
        settings: Settings,
    ) -> None:
        self._model = model
        self._scorer = scorer
        self._pose = pose
        self._accelerator = accelerator
        self._max_states: int = settings["max_num_reqs"]
        self._max_tokens: int = settings["max_num_batched_tokens"]
        if accelerator.device.type == "cpu":
            self._max_tokens = min(self._max_tokens, _CPU_BATCH_TOKENS)
        self._memory = Memory(_options(settings).share_memory_mb * 2**20)
        self._documents: dict[Hashable, _Document] = {}
        self._refused: list[Answer] = []
        self._forwards = 0

    def submit(self, request: Request) -> None:
        settings, prompt = request.settings, request.prompt
        options = _options(settings)
        shares = options.share_forwards and not settings["timing"]
        key = (prompt.text, prompt.hide, bool(settings["add_bos_token"])) if shares else object()
        document = self._documents.get(key) or _Document(self._pose(request), shares)
        run = document.problem.begin(request, Rules.of(settings, options))
        if isinstance(run, Answer):
            self._refused.append(run)
            return
        generator = None
        if settings["temperature"] > 0:
            generator = torch.Generator(self._accelerator.device).manual_seed(request.seed % 2**63)
        document.jobs.append(_Job(request, run, document, generator))
        self._documents[key] = document

    def step(self) -> list[Answer]:
        with torch.inference_mode():
            self._advance(self._forward())
        answers, self._refused = self._refused, []
        for key, document in list(self._documents.items()):
            if finished := [job for job in document.jobs if job.run.finish_reason]:
                answers += [document.problem.answer(job.request, job.run) for job in finished]
                document.jobs = [job for job in document.jobs if not job.run.finish_reason]
            if not document.jobs:
                del self._documents[key]
                self._memory.forget(document)
        return answers

    def close(self) -> None:
        self._documents.clear()
        self._memory.clear()
        # Not `del`: closing twice is allowed.
        vars(self).pop("_model", None)
        vars(self).pop("_scorer", None)
        self._accelerator.release()

    def reset(self) -> None:
        self._memory.clear()
        self._accelerator.reset_peak()

    def stats(self) -> Stats:
        return Stats(forwards=self._forwards, peak_memory_bytes=self._accelerator.peak_bytes())

    def _forward(self) -> list[tuple[_Job, Result]]:
        """Run one batch, oldest documents first. Returns the jobs whose forward is now at hand."""
        ready: list[tuple[_Job, Result]] = []
        batch: dict[Hashable, tuple[State, list[_Job]]] = {}
        tokens, full = 0, False
        for document in self._documents.values():
            for job in document.jobs:
                state = job.run.state
                if result := self._memory.get(document, state):
                    ready.append((job, result))
                elif entry := batch.get((document, state.key)):
                    entry[1].append(job)
                elif batch and (
                    full or len(batch) == self._max_states or tokens + len(state.tokens) > self._max_tokens
                ):
                    full = True
                else:
                    batch[document, state.key] = state, [job]
                    tokens += len(state.tokens)
            if full:
                break
        if batch:
            results = self._model.forward([state for state, _ in batch.values()])
            self._forwards += len(batch)
            for (state, jobs), result in zip(batch.values(), results, strict=True):
                ready += [(job, result) for job in jobs]
                if jobs[0].document.shares:
                    self._memory.put(jobs[0].document, state, result)
        return ready

    def _advance(self, ready: list[tuple[_Job, Result]]) -> None:
        greedy, sampled = [], []
        most: dict[int, tuple[Result, int]] = {}
        for job, result in ready:
            if job.generator and job.run.wanted:
                sampled.append((job, result))
                continue
            greedy.append((job, result))
            if job.run.wanted > most.get(id(result), (result, len(result.greedy)))[1]:
                most[id(result)] = result, job.run.wanted
        self._scorer.greedy(list(most.values()))
        draws = self._scorer.sampled(
            [(r.features[: job.run.wanted], job.request.settings["temperature"], job.generator) for job, r in sampled]
        )
        for (job, result), scores in zip(sampled, draws, strict=True):
            job.run.advance(result, scores)
        for job, result in greedy:
            self._follow(job, result)

    def _follow(self, job: _Job, result: Result | None) -> None:
        """Advance through every state that other cases have already been in."""
        run = job.run
        while result and len(result.greedy) >= run.wanted:
            run.advance(result, result.greedy[: run.wanted])
            result = None if run.finish_reason or job.generator else self._memory.get(job.document, run.state)


def _options(settings: Settings) -> TorchOptions:
    return TorchOptions(**settings.family("backend_args"))
