"""From a request to its walk, and from a finished walk to its answer."""

from abc import ABC, abstractmethod

from raybench import records
from raybench.config.strategies import is_on_a_canvas
from raybench.engines.decoding.canvas_checks import NO_CANVAS_FOR_A_MASKED_LM
from raybench.engines.decoding.masked_walk import Gaps, MaskedWalk
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.walk import Outcome, Walk
from raybench.engines.decoding.walks import WALKS
from raybench.engines.prompts import text_to_encode
from raybench.engines.protocol import Request, too_long
from raybench.engines.torch.options import TorchOptions
from raybench.engines.torch.tokenizer import Tokenizer
from raybench.records import Answer

_EMPTY = "empty prompt: it has no tokens."


class Problems(ABC):
    """The requests that one kind of model can take."""

    def __init__(self, tokenizer: Tokenizer, conventions: Conventions, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._conventions = conventions

    def pose(self, request: Request) -> Walk | Answer:
        """The request's walk, or the answer that refuses it."""
        settings = request.settings
        options = TorchOptions(**settings.family("backend_args"))
        policy = Policy.of(request, self._conventions)
        limit = min(settings["max_model_len"], self._max_length)
        return self._pose(request, policy, limit, shares=options.shares(settings))

    @abstractmethod
    def _pose(self, request: Request, policy: Policy, limit: int, *, shares: bool) -> Walk | Answer: ...

    def answer(self, walk: Walk, outcome: Outcome) -> Answer:
        return walk.answer(outcome, self._tokenizer.decode(outcome.output_ids))


class DecoderProblems(Problems):
    def _pose(self, request: Request, policy: Policy, limit: int, *, shares: bool) -> Walk | Answer:
        ids, _ = self._tokenizer.encode(*text_to_encode(request, self._tokenizer.bos_token))
        if request.prompt.hide:
            return _refusal(request, ids, "infill needs a masked LM, such as distilbert/distilbert-base-uncased.")
        if not ids:
            return _refusal(request, ids, _EMPTY)
        if len(ids) >= limit:
            return too_long(request.id, len(ids), limit)
        if is_on_a_canvas(request.settings) and len(ids) + request.settings["max_tokens"] > limit:
            return _refusal(
                request,
                ids,
                f"prompt too long: {len(ids)} tokens and a canvas of {request.settings['max_tokens']} are over the "
                f"limit of {limit}. Raise max_model_len, lower max_tokens, or use fewer few-shot examples.",
            )
        walk = WALKS[request.settings["decoding_strategy"]]
        return walk(request, ids, policy, self._conventions, shares=shares, max_length=limit)


class MaskedProblems(Problems):
    def _pose(self, request: Request, policy: Policy, limit: int, *, shares: bool) -> Walk | Answer:
        ids, body = self._tokenizer.encode(request.prompt.text)
        if is_on_a_canvas(request.settings):
            return _refusal(request, ids, NO_CANVAS_FOR_A_MASKED_LM)
        gaps = (self._infill if request.prompt.hide else self._continuation)(request, ids, body, limit)
        if isinstance(gaps, Answer):
            return gaps
        return MaskedWalk(request, ids, policy, self._conventions, shares=shares, gaps=gaps)

    def _infill(self, request: Request, ids: list[int], body: slice, limit: int) -> Gaps | Answer:
        assert request.prompt.hide
        ordinary = [position for position in range(len(ids))[body] if ids[position] not in self._tokenizer.special]
        if not ordinary:
            return _refusal(request, ids, "empty prompt: it has no tokens to hide.")
        if len(ids) > limit:
            return too_long(request.id, len(ids), limit)
        return Gaps(text=ids, positions=request.prompt.hide.choose(ordinary), when_full=records.EOS)

    def _continuation(self, request: Request, ids: list[int], body: slice, limit: int) -> Gaps | Answer:
        """A masked LM continues a prompt by filling masks between its last word and the closing token."""
        settings = request.settings
        if not ids[body]:
            return _refusal(request, ids, _EMPTY)
        if len(ids) >= limit:
            return too_long(request.id, len(ids), limit)
        count = min(settings["max_tokens"], limit - len(ids))
        return Gaps(
            text=[*ids[: body.stop], *[self._tokenizer.mask] * count, *ids[body.stop :]],
            positions=range(body.stop, body.stop + count),
            when_full=records.MAX_TOKENS if count == settings["max_tokens"] else records.MAX_MODEL_LEN,
            eos=None if settings["ignore_eos"] else self._tokenizer.eos,
            max_repetition_run=settings["max_repetition_run"],
        )

    def answer(self, walk: Walk, outcome: Outcome) -> Answer:
        if not walk.request.prompt.hide:
            return super().answer(walk, outcome)
        assert isinstance(walk, MaskedWalk)
        ids, body = self._tokenizer.encode(walk.request.prompt.text)
        filled = dict(zip(walk.gaps.positions, outcome.output_ids, strict=True))
        text = [filled.get(position, token) for position, token in enumerate(ids)]
        answer = walk.answer(outcome, self._tokenizer.decode(text[body]))
        answer.target_ids = [ids[position] for position in filled]
        return answer


def _refusal(request: Request, ids: list[int], message: str) -> Answer:
    return Answer(request_id=request.id, input_tokens=len(ids), error=message, permanent=True)
