"""What of an answer is scored, and what a chat template makes of a prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.models.utils import postprocess_generated_text

import raybench
from raybench import ConfigError
from raybench.engines import Identity
from raybench.planner import generations
from raybench.records import Prompt, Trim
from raybench.store.files import Files
from raybench.store.marker import Marker
from tests.tasks.folder import documents, notices, planned, run, task

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")

TOKENS = {"98": "<|eos|>", "100": "<|bos|>", "101": "<|eot_id|>", "102": "<|pad|>", "103": "</think>"}
THINKING = "<think>\nOne idea.\n\nAnother.\n</think>\n\nA0\n\nMore."


def with_tokenizer(bench, **more):
    """Laid out like Dream's: it asks for code of its own, and has no tokenizer.json."""
    listed = {number: {"content": text, "special": "|" in text} for number, text in TOKENS.items()}
    config = {"added_tokens_decoder": listed, "eos_token": "<|eos|>", "bos_token": {"content": "<|bos|>"}}
    config |= {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}, **more}
    (bench.folder / "model/tokenizer_config.json").write_text(json.dumps(config))
    (bench.folder / "model/generation_config.json").write_text('{"eos_token_id": [98, 101]}')
    (bench.folder / "model/vocab.json").write_text('{"a": 0}')
    (bench.folder / "model/merges.txt").write_text("#version: 0.2\n")


def scored_text(bench):
    return raybench.open_results(bench.store).samples()["text"][0].as_py()


@given(st.lists(st.sampled_from(["a", " ", "\n", "Q:", "</think>"])), st.sampled_from([None, "</think>"]))
def test_stop_strings_and_reasoning_are_cut_as_lm_eval_cuts_them(pieces, think_end):
    answer, until = "".join(pieces), ("\n\n", "Q:")
    prompt = Prompt(0, "", until, trim=Trim.from_json(Trim(think_end).to_json()))
    assert prompt.cut(answer) == postprocess_generated_text(answer, list(until), think_end)


@pytest.mark.parametrize("answer", ["A0<|eot_id|>and more", "<|bos|>A<|pad|>0<|eos|>x", "A0\n<|pad|>\nx"])
def test_an_answer_ends_at_any_eos_and_has_no_special_token(bench, answer):
    task(bench)
    bench.model(text=answer)
    with_tokenizer(bench)

    assert run(bench)[0]["score"] == 0.1
    assert scored_text(bench) == "A0"


def test_until_and_think_end_token_score_stored_answers_again(bench):
    task(bench)
    bench.model(text=THINKING)
    with_tokenizer(bench)

    assert (run(bench)[0]["score"], scored_text(bench)) == (0, "<think>\nOne idea.")
    for token in ("</think>", 103):
        assert (run(bench, think_end_token=token)[0]["score"], scored_text(bench)) == (0.1, "A0")
    assert (run(bench, think_end_token="</think>", until=0)[0]["score"], scored_text(bench)) == (0, "A")
    assert len(bench.events("answer")) == 10
    with pytest.raises(ConfigError, match="think_end_token 7 is not the id"):
        planned(bench, think_end_token=7)


def test_a_template_needs_none_of_the_tokenizers_own_code(bench):
    task(bench)
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}{{ tone }}"
    with_tokenizer(bench, chat_template=template + "{% if enable_thinking is false %}<no>{% endif %}")

    found = documents(bench, apply_chat_template=True, chat_template_args={"tone": "!"}, enable_thinking=False)

    assert found[0].prompts[0].text == "<|bos|>Q0?<|eot_id|>!<no>"
    with pytest.raises(ConfigError, match="enable_thinking needs think_end_token"):
        planned(bench, apply_chat_template=True, enable_thinking=True)


def test_a_template_that_refuses_a_system_message_goes_without_it_and_says_so(bench):
    task(bench)
    refusal = "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    with_tokenizer(bench, chat_template="{% for m in messages %}" + refusal + "{{ m.content }}{% endfor %}")
    settings = {"apply_chat_template": True, "system_instruction": "Be brief."}

    assert documents(bench, **settings)[0].prompts[0].text == "Q0?"
    assert "refuses a system message (no system role)" in notices(bench, **settings)


@pytest.mark.parametrize(
    ("start", "adds_bos", "is_new"), [("<|bos|>", True, True), ("<|bos|>", False, False), ("", True, False)]
)
def test_only_samples_whose_prompt_had_two_bos_tokens_get_a_new_key(bench, start, adds_bos, is_new):
    task(bench, doc_to_text=start + "{{q}}")

    def key():
        planner = planned(bench)
        (case,) = planner.cases.values()
        return generations.key_of(case, Identity("v", "w"), planner.documents(case), Marker(Files(bench.store), {}))

    before = key()
    with_tokenizer(bench, add_bos_token=adds_bos)
    assert (key() != before) == is_new
