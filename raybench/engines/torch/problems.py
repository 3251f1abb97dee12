"""From a prompt to a run, and from a finished run to its answer."""

from abc import ABC, abstractmethod

from raybench import records
from raybench.engines.protocol import Request, too_long
from raybench.engines.torch.rules import Rules
from raybench.engines.torch.runs import DecoderRun, MaskedRun, Run
from raybench.engines.torch.tokenizer import Tokenizer
from raybench.records import Answer


class Problem(ABC):
    """One tokenized prompt, which all the cases of a document have in common."""

    def __init__(self, request: Request, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._ids = self._encode(request)

    @abstractmethod
    def begin(self, request: Request, rules: Rules) -> Run | Answer:
        """The request's run, or the answer that refuses it."""

    def answer(self, request: Request, run: Run) -> Answer:
        output_ids, finish_reason = run.outcome()
        real = [token for token in output_ids if token != run.mask]
        return Answer(
            request_id=request.id,
            text=self._tokenizer.decode(real),
            output_ids=output_ids,
            input_tokens=len(self._ids),
            output_tokens=len(real),
            nfe=run.nfe,
            decode_tokens=run.decode_tokens,
            decode_nfe=run.decode_nfe,
            finish_reason=finish_reason,
            first_token_at=run.first_token_at,
        )

    @abstractmethod
    def _encode(self, request: Request) -> list[int]: ...

    def _limit(self, request: Request) -> int:
        return int(min(request.settings["max_model_len"], self._max_length))

    def _refuse(self, request: Request, message: str = "empty prompt: it has no tokens.") -> Answer:
        return Answer(request_id=request.id, input_tokens=len(self._ids), error=message, permanent=True)


class DecoderProblem(Problem):
    def begin(self, request: Request, rules: Rules) -> Run | Answer:
        if request.prompt.hide:
            return self._refuse(request, "infill needs a masked LM, such as distilbert/distilbert-base-uncased.")
        if not self._ids:
            return self._refuse(request)
        if len(self._ids) >= (limit := self._limit(request)):
            return too_long(request.id, len(self._ids), limit)
        tokenizer = self._tokenizer
        return DecoderRun(rules, self._ids, request.settings, mask=tokenizer.mask, eos=tokenizer.eos, max_length=limit)

    def _encode(self, request: Request) -> list[int]:
        bos = self._tokenizer.bos_token if request.settings["add_bos_token"] else ""
        return self._tokenizer.encode(bos + request.prompt.text)[0]


class _MaskedProblem(Problem):
    _body: slice
    """The text's own tokens, without those that the tokenizer puts around them."""

    def _encode(self, request: Request) -> list[int]:
        ids, self._body = self._tokenizer.encode(request.prompt.text)
        return ids


class Continuation(_MaskedProblem):
    """A masked LM continues a prompt by filling masks between its last word and the closing token."""

    def begin(self, request: Request, rules: Rules) -> Run | Answer:
        settings, tokenizer, end = request.settings, self._tokenizer, self._body.stop
        if not self._ids[self._body]:
            return self._refuse(request)
        if len(self._ids) >= (limit := self._limit(request)):
            return too_long(request.id, len(self._ids), limit)
        count = min(settings["max_tokens"], limit - len(self._ids))
        return MaskedRun(
            rules,
            [*self._ids[:end], *[tokenizer.mask] * count, *self._ids[end:]],
            range(end, end + count),
            mask=tokenizer.mask,
            when_full=records.MAX_TOKENS if count == settings["max_tokens"] else records.MAX_MODEL_LEN,
            eos=None if settings["ignore_eos"] else tokenizer.eos,
            max_nfe=settings["max_nfe"],
            max_repetition_run=settings["max_repetition_run"],
        )


class Infill(_MaskedProblem):
    def __init__(self, request: Request, tokenizer: Tokenizer, max_length: int) -> None:
        super().__init__(request, tokenizer, max_length)
        assert request.prompt.hide
        body = range(len(self._ids))[self._body]
        self._hidden = request.prompt.hide.choose([i for i in body if self._ids[i] not in tokenizer.special])

    def begin(self, request: Request, rules: Rules) -> Run | Answer:
        if not self._hidden:
            return self._refuse(request, "empty prompt: it has no tokens to hide.")
        if len(self._ids) > (limit := self._limit(request)):
            return too_long(request.id, len(self._ids), limit)
        mask, max_nfe = self._tokenizer.mask, request.settings["max_nfe"]
        return MaskedRun(rules, self._ids, self._hidden, mask=mask, when_full=records.EOS, max_nfe=max_nfe)

    def answer(self, request: Request, run: Run) -> Answer:
        assert isinstance(run, MaskedRun)
        answer = super().answer(request, run)
        answer.text = self._tokenizer.decode([token for token in run.text_ids()[self._body] if token != run.mask])
        answer.target_ids = [self._ids[position] for position in self._hidden]
        return answer
