import itertools
import json
import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

from raybench import records
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.torch.backend import TorchBackend
from raybench.errors import ConfigError
from raybench.records import Hide, Prompt
from tests.engines.torch_kit import EOS, MASK, Driver, outcomes, spell
from tests.kit import make_tiny_models

PAD = 97
TEXT = "The quick brown fox jumps over the lazy dog."
INFILL = Prompt(0, TEXT, hide=Hide(14, seed=3))
# The padding id is one that no text here holds: RoBERTa gives it no position, and the backend never pads.
SIZES = {"vocab_size": 100, "max_position_embeddings": 96, "initializer_range": 0.4, "pad_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), EOS)
CONFIGS = {
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "bert": LAYERS | {"tie_word_embeddings": False},
    "roberta": LAYERS,
    "albert": LAYERS | {"embedding_size": 16, "hidden_act": "relu"},
    "xlm-roberta": LAYERS,
    "modernbert": LAYERS | IDS | {"local_attention": 8},
}


def write_masked_lm(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    make_tiny_models.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [("<|pad|>", PAD), ("<|eos|>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<|pad|> $A <|eos|>", special_tokens=ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilbert")
    write_masked_lm(folder, "distilbert")
    return folder


@pytest.fixture(scope="module")
def driver(folder):
    return Driver(folder, block_size=4, buffer_size=2, accept_threshold=0.4)


@torch.no_grad()
def by_the_book(model, ids, hidden, mask, size, buffer, add, semi, accept):
    """The algorithm on transformers' own model, with no batch and no short cut. Returns the tokens and the NFE."""
    ids = torch.tensor(ids)
    ids[hidden] = mask
    blocks = [hidden[start : start + size] for start in range(0, len(hidden), size)]
    opened = nfe = 0
    while (ids[hidden] == mask).any():
        progress = [(ids[block] != mask).sum().item() / len(block) for block in blocks]
        low = next(index for index, share in enumerate(progress) if share < 1)
        if opened == low or (opened < low + buffer and progress[min(opened, len(blocks)) - 1] >= add):
            opened += 1
        logits = model(ids[None]).logits[0]
        logits[:, mask] = -torch.inf
        confidence, tokens = logits.softmax(1).max(1)
        nfe += 1
        for index, block in enumerate(blocks[:opened]):
            masks = [position for position in block if ids[position] == mask]
            chosen = [position for position in masks if confidence[position] > accept]
            if masks and not chosen and (index == 0 or progress[index - 1] >= semi):
                chosen = [max(masks, key=confidence.__getitem__)]
            ids[chosen] = tokens[chosen]
    return ids[hidden].tolist(), nfe


def assert_infills_by_the_book(folder, model, texts, mask, grid):
    names = ("block_size", "buffer_size", "add_block_threshold", "semi_complete_threshold", "accept_threshold")
    work = [(Prompt(0, text, hide=INFILL.hide), dict(zip(names, row, strict=True))) for text in texts for row in grid]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for (prompt, case), answer in zip(work, Driver(folder).together(work), strict=True):
        ids = tokenizer.encode(prompt.text).ids
        hidden = prompt.hide.choose(list(range(1, len(ids) - 1)))
        assert (answer.output_ids, answer.nfe) == by_the_book(model, ids, hidden, mask, *case.values())
        assert answer.target_ids == [ids[position] for position in hidden]
        assert answer.finish_reason == records.EOS


@pytest.mark.parametrize("kind", CONFIGS)
def test_infill_equals_the_plain_algorithm_on_transformers_model(tmp_path, kind):
    grid = [
        (4, 1, 0.1, 0.9, 0.4),
        (3, 3, 0.0, 0.5, 0.5),
        (5, 2, 0.4, 1.0, 0.3),
        (32, 4, 0.1, 0.9, 1.0),
        (1, 3, 0, 0, 1),
    ]

    assert_infills_by_the_book(tmp_path, write_masked_lm(tmp_path, kind), [TEXT, "Brief."], MASK, grid)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"]
)
def test_pretrained_models_infill_as_they_do_in_transformers(name):
    folder = weights.locate(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = "A baker sells 12 loaves on Monday and twice as many on Tuesday. How many loaves does she sell in all? " * 3
    assert tokenizer(text).input_ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids

    assert_infills_by_the_book(folder, model, [text], tokenizer.mask_token_id, [(8, 2, 0.1, 0.9, 0.7)])


def test_an_infill_answer_holds_the_filled_in_text(driver):
    answer = driver.one(INFILL, max_tokens=2)

    expected = list(TEXT)
    for position, token in zip(INFILL.hide.choose(list(range(len(TEXT)))), answer.output_ids, strict=True):
        expected[position] = spell([token])
    assert answer.text == "".join(expected)
    assert (answer.input_tokens, answer.output_tokens) == (len(TEXT) + 2, 14)
    assert (answer.decode_tokens, answer.decode_nfe) == (14, answer.nfe)


def test_infill_ignores_the_settings_that_the_backend_says_it_does(driver):
    other = {"max_tokens": 1, "exact_length": True, "ignore_eos": True, "max_repetition_run": 1, "add_bos_token": True}
    other |= {"decoding_strategy": "multi_bd", "auto_max_nfe_warmup_steps": 1, "auto_max_nfe_tpf_floor": 100.0}
    on_infill, elsewhere = (TorchBackend().simplify(Settings(dataset_name=task)) for task in ("infill", "gsm8k"))

    assert on_infill.keys() - elsewhere.keys() == other.keys()
    assert outcomes([driver.one(INFILL, **other)]) == outcomes([driver.one(INFILL)])


def test_max_nfe_leaves_masks_in_the_ids_but_not_in_the_text(driver):
    answer = driver.one(INFILL, max_nfe=3, accept_threshold=1.0)

    assert (answer.finish_reason, answer.output_tokens, answer.output_ids.count(MASK)) == (records.MAX_NFE, 3, 11)
    assert "<|mask|>" not in answer.text


def test_special_tokens_in_a_text_are_neither_hidden_nor_filled(driver):
    answer = driver.one(Prompt(0, "a<|mask|>b<|eos|>", hide=Hide(9, 0)))

    assert spell(answer.target_ids) == "ab"
    assert answer.output_tokens == 2


def test_a_grid_runs_fewer_forwards_for_the_same_answers(driver):
    grid = itertools.product((0.2, 0.3, 0.5, 0.9), (4, 8), (1, 2))
    work = [(INFILL, {"accept_threshold": a, "block_size": size, "buffer_size": buffer}) for a, size, buffer in grid]
    alone = driver.alone(work)
    before = driver.forwards

    assert outcomes(driver.together(work)) == outcomes(alone)
    assert driver.forwards - before < 0.7 * sum(answer.nfe for answer in alone)


def test_a_prompt_is_continued_up_to_max_tokens_or_the_models_length(driver):
    short, long = driver.together([("Once", {"max_tokens": n, "ignore_eos": True}) for n in (10, 500)])

    assert (short.output_tokens, short.finish_reason, short.target_ids) == (10, records.MAX_TOKENS, None)
    assert short.text == spell(short.output_ids)
    assert (long.output_tokens, long.finish_reason) == (96 - 6, records.MAX_MODEL_LEN)


@pytest.mark.parametrize(
    ("token", "case", "expected"),
    [
        (EOS, {}, ([], 1, records.EOS)),
        (EOS, {"ignore_eos": True}, ([EOS] * 6, 3, records.MAX_TOKENS)),
        (5, {"max_repetition_run": 3}, ([5] * 4 + [MASK] * 2, 2, records.MAX_REPETITION)),
    ],
)
def test_a_continuation_stops_at_eos_or_a_repetition(tmp_path, token, case, expected):
    model = write_masked_lm(tmp_path, "distilbert")
    model.vocab_projector.bias.data[token] = 100
    model.save_pretrained(tmp_path)

    answer = Driver(tmp_path, block_size=2, max_tokens=6).one("Once", **case)

    assert outcomes([answer]) == [expected]


def test_long_and_empty_prompts_get_permanent_errors(driver):
    prompts = [Prompt(0, "x" * 95, hide=Hide(2, 0)), "x" * 94, Prompt(0, "", hide=Hide(2, 0)), ""]
    fits = Prompt(0, "x" * 94, hide=Hide(2, 0))

    *refused, served = driver.together([(prompt, {}) for prompt in (*prompts, fits)])

    assert [answer.error.split(":")[0] for answer in refused] == ["prompt too long"] * 2 + ["empty prompt"] * 2
    assert all(answer.permanent for answer in refused)
    assert served.finish_reason == records.EOS


def test_a_masked_lm_is_not_run_under_a_decoders_name(folder):
    with pytest.raises(ConfigError, match="Remove model_name"):
        Driver(folder, model_name="sdar")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "novel"}, "no masked LM of type 'novel'"),
        ({"n_layers": 3}, r"layer\.2"),
        ({"dim": 16}, "weight"),
    ],
)
def test_a_masked_lm_that_does_not_load_whole_is_refused(tmp_path, change, words):
    write_masked_lm(tmp_path, "distilbert")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))

    with pytest.raises(ConfigError, match=words):
        Driver(tmp_path)


def test_the_driver_needs_no_torch(folder):
    script = f"""
import sys
from raybench.config.settings import Settings
from raybench.engines.registry import backend_type
backend, settings = backend_type("torch")(), Settings(model_path={str(folder)!r})
backend.check(settings), backend.simplify(settings), list(backend.notices(settings))
backend.identify(settings, download=False)
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
