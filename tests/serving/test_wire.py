"""The completions and chat protocols as vLLM and SGLang speak them, in both directions."""

import json

import pytest

from raybench.config.settings import Settings
from raybench.engines import Request
from raybench.engines.server import diffulex, wire
from raybench.records import EOS, MAX_REPETITION, MAX_TOKENS, Prompt, Trim
from raybench.tasks.protocol import DocumentMaker

ROLE = {"delta": {"role": "assistant", "content": ""}}
QUESTION = [{"role": "user", "content": "One?"}]


def read(*chunks):
    """The nth chunk arrives after n seconds. One without `choices` or `object` is a choice."""
    reply = wire.Reply(Request(0, Prompt(0, "One?"), Settings()))
    for now, chunk in enumerate(chunks, 1):
        whole = chunk if {"choices", "object"} & chunk.keys() else {"choices": [chunk]}
        reply.feed(f"data: {json.dumps(whole)}\r\n\r\n".encode(), now)
    reply.feed(b"data: [DONE]\n", 99)
    return reply.finished()


def body(prompt, **settings):
    return wire.body_of(Request(0, prompt, Settings(settings)), "m", stream=True)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([ROLE, {"delta": {"content": "a"}, "finish_reason": "stop"}], ("a", 2, EOS)),
        ([{"choices": []}, {"text": ""}, {"text": "a"}, {"text": "", "finish_reason": "length"}], ("a", 3, MAX_TOKENS)),
        ([ROLE, {"delta": {"reasoning_content": "Hm"}}, {"delta": {"content": "a"}}], ("a", 2, None)),
        ([ROLE, {"delta": {"reasoning": "Hm", "content": None}}, {"finish_reason": "length"}], ("", 2, MAX_TOKENS)),
        ([ROLE, {"delta": {}, "finish_reason": "stop"}], ("", 2, EOS)),
        (
            [{"index": 1, "text": "b"}, {"index": 0, "text": "a", "finish_reason": "repetition"}],
            ("a", 2, MAX_REPETITION),
        ),
    ],
)
def test_the_text_and_the_first_token_are_those_of_the_answer(chunks, expected):
    answer = read(*chunks)
    assert (answer.text, answer.first_token_at, answer.finish_reason) == expected


@pytest.mark.parametrize(
    "last",
    [
        {"text": "half an ans", "finish_reason": "abort"},
        {"text": "", "finish_reason": "error"},
        {"delta": {}, "finish_reason": "content_filter"},
        {"delta": {"refusal": "No."}, "finish_reason": "stop"},
        {"text": "", "finish_reason": {"type": "abort"}},
        {"text": "a", "finish_reason": "stop", "matched_stop": "NaN happened"},
        {"text": "a", "finish_reason": "insufficient_system_resource"},
        {"object": "error", "message": "out of memory"},
        {"delta": {}},
    ],
)
def test_a_reply_that_is_no_answer_is_not_taken_for_one(last):
    with pytest.raises(wire.BadReply):
        read(ROLE, last)


@pytest.mark.parametrize(
    "error", [b'error: {"message": "Context size"}', b'event: error\ndata: {"message": "Context size"}']
)
def test_an_error_outside_the_data_ends_the_answer(error):
    reply = wire.Reply(Request(0, Prompt(0, "One?"), Settings()))
    with pytest.raises(wire.BadReply, match="Context size"):
        reply.feed(b'data: {"choices": [{"text": "half"}]}\n\n' + error + b"\n\ndata: [DONE]\n\n", 1)


@pytest.mark.parametrize("special", [(), ("<|im_end|>",)])
def test_special_tokens_of_diffulex_are_not_scored(special):
    reply = diffulex.Reply(Request(0, Prompt(0, "One?", trim=Trim(special=special)), Settings()))
    final = {"text": "1<|im_end|>", "token_ids": [5, 6], "nfe": 2, "finish_reason": EOS}
    reply.take_whole(json.dumps(final).encode(), 1)
    if special:
        assert reply.request.prompt.cut(reply.finished().text) == "1"
    else:
        with pytest.raises(wire.Unfit, match="tokenizer_path"):
            reply.finished()


def test_a_stream_with_no_end_is_given_up(monkeypatch):
    monkeypatch.setattr(wire, "MAX_REPLY_BYTES", 1000)
    with pytest.raises(wire.BadReply, match="limit"):
        read(*[{"text": "more"}] * 100)


def test_a_model_that_thinks_is_not_stopped_inside_its_reasoning():
    assert body(Prompt(0, "One?", ("\n\n",)))["stop"] == ["\n\n"]
    assert "stop" not in body(Prompt(0, "One?", ("\n\n",), trim=Trim("</think>")))


def test_a_server_is_told_to_continue_an_answer_that_the_task_has_begun():
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    plain, continued = (body(DocumentMaker().prompt(json.dumps(m), is_messages=True)) for m in (QUESTION, begun))

    assert (continued["continue_final_message"], continued["add_generation_prompt"]) == (True, False)
    assert continued.keys() - plain.keys() == {"continue_final_message", "add_generation_prompt"}


def test_template_arguments_join_those_of_extra_body_and_null_removes_a_field():
    extra = {"backend_args.extra_body": {"chat_template_kwargs": {"tone": "dry"}, "stream_options": None}}

    sent = body(Prompt(0, json.dumps(QUESTION), is_messages=True), enable_thinking=False, **extra)

    assert sent["chat_template_kwargs"] == {"enable_thinking": False, "tone": "dry"} and "stream_options" not in sent
