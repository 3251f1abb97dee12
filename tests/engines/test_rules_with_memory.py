"""Rules that remember, draw and hide tokens again, and those that try to do so behind raybench's back."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybench.config.settings import Settings
from raybench.config.strategies import ON_A_CANVAS
from raybench.engines import Request
from raybench.engines.decoding.decoder import Decoder
from raybench.engines.decoding.policy import Conventions, Policy
from raybench.engines.decoding.walks import WALKS
from raybench.records import Hide, Prompt
from tests.engines.test_decoding import Hashing
from tests.engines.test_torch_masked import write_masked_lm
from tests.engines.torch_kit import MASK, Driver, outcomes, spell, tiny
from tests.kit.canvas_referee import Referee

SOURCE = """
import numpy as np
import raybench

def rule(block, tau, hide):
    has_held = np.array([block.memory.get(position) for position in block.position]) == block.token
    block.memory.update(zip(block.position, block.token))
    doubtful = block.filled.confidence * (1 + block.filled.token % 2) < hide * block.random.random()
    return raybench.Choice(has_held | (block.confidence > tau), block.filled.position[doubtful])
"""
STRATEGIES = ("d2f", "multi_bd", *ON_A_CANVAS)
SMALL = {"block_size": 8, "buffer_size": 2, "max_tokens": 24, "exact_length": True, "ignore_eos": True}


def moody(tau=0.7, hide=0.8):
    return {"accept_rule": "moody.py:rule", "source": SOURCE, "rule_args.tau": tau, "rule_args.hide": hide}


def written(source, **arguments):
    return {"accept_rule": "/far/rules.py:rule", "source": source} | {f"rule_args.{k}": v for k, v in arguments.items()}


class PlainRule:
    """Applies `SOURCE` to one sample, with none of raybench's bookkeeping."""

    def __init__(self, case):
        namespace = {}
        exec(SOURCE, namespace)
        self._call = lambda block: namespace["rule"](block, case["rule_args.tau"], case["rule_args.hide"])
        self._kept = {"memory": {}, "random": np.random.default_rng(case["seed"])}
        self.accepted = {}

    def __call__(self, forward, places, masks, tokens, confidences):
        """The indices of the masks to fill, and the places to hide."""
        standing = [place for place in places if place in self.accepted]
        _, had, sure = (np.array([self.accepted[place][part] for place in standing]) for part in range(3))
        filled = SimpleNamespace(position=np.array(standing, int), token=had, confidence=sure)
        arrays = {"position": np.array(masks), "token": np.array(tokens), "confidence": np.array(confidences)}
        choice = self._call(SimpleNamespace(filled=filled, **arrays, **self._kept))
        chosen = choice.accept.nonzero()[0].tolist() or [int(np.argmax(confidences))]
        self.accepted |= {masks[index]: (forward, tokens[index], confidences[index]) for index in chosen}
        for place in choice.remask:
            del self.accepted[place]
        return chosen, choice.remask.tolist()


def one_block_at_a_time(prompt, case):
    """`multi_bd` on `Hashing`'s scores, after a prompt of whole blocks. A block ends in a forward that caches it."""
    rule, before, nfe = PlainRule(case), [tuple(prompt)], 1
    for low in range(0, 12, 4):
        block = [0] * 4
        while masks := [low + index for index, token in enumerate(block) if token == 0]:
            nfe += 1
            luck = random.Random(repr((tuple(block), *before)))
            tokens, confidences = [luck.randint(1, 40) for _ in masks], [luck.random() for _ in masks]
            chosen, hidden = rule(nfe, range(low, low + 4), masks, tokens, confidences)
            for place, token in [*((masks[index], tokens[index]) for index in chosen), *((p, 0) for p in hidden)]:
                block[place - low] = token
        before, nfe = [tuple(block), *before], nfe + 1
    return [rule.accepted[place][1] for place in range(12)], [rule.accepted[place][0] for place in range(12)], nfe - 1


def walked(executor, work, *, shares=True, drop_every=0):
    decoder, conventions, answers = Decoder(executor), Conventions(mask=0, eos=1), {}
    for number, (prompt, case) in enumerate(work):
        request = Request(number, Prompt(0, ""), Settings(case), case["seed"], SOURCE)
        policy = Policy.of(request, conventions)
        decoder.submit(WALKS["multi_bd"](request, prompt, policy, conventions, shares=shares, max_length=99))
    for step in itertools.count(1):
        answers |= {walk.request.id: walk.answer(outcome, "") for walk, outcome in decoder.step()}
        if not decoder.unfinished:
            return [(answer.output_ids, answer.accepted_at, answer.nfe) for _, answer in sorted(answers.items())]
        if drop_every and step % drop_every == 0:
            decoder.drop_cache()


CASES = st.builds(
    lambda tau, hide, seed: moody(tau, hide) | {"seed": seed, "block_size": 4, "max_tokens": 12, "exact_length": True},
    st.sampled_from([0.5, 0.9]),
    st.sampled_from([0, 0.8]),
    st.integers(0, 2),
)
PROMPTS = st.sampled_from([[2, 3, 4, 5], [2, 3, 4, 5, 6, 7, 8, 9], [2, 3, 4]])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(PROMPTS, CASES, st.integers(1, 3)), min_size=1, max_size=6), st.integers(1, 9), st.integers(0, 3)
)
def test_a_sample_is_the_same_alone_in_any_batch_and_after_its_cache_was_given_up(cases, nodes, drop_every):
    work = [(prompt, case | {"buffer_size": buffer, "ignore_eos": buffer < 3}) for prompt, case, buffer in cases]

    together = walked(Hashing(batch_nodes=nodes, cache_rows=60), work, drop_every=drop_every)

    assert together == [walked(Hashing(), [each], shares=False)[0] for each in work]
    for (prompt, case), answer in zip(work, together, strict=True):
        if case["buffer_size"] == 1 and len(prompt) % 4 == 0:
            assert answer == one_block_at_a_time(prompt, case)


@pytest.mark.parametrize("family", ["dream", "llada"])
def test_on_a_canvas_a_sample_in_a_grid_equals_that_of_a_plain_decoder(tiny_models, family):
    referee, common = Referee(tiny_models / family, 100), {"model_name": family, "block_size": 8, "max_tokens": 16}
    grid = itertools.product(ON_A_CANVAS, (0.4, 0.8), (0, 1))
    cases = [common | moody(tau) | {"decoding_strategy": name, "seed": seed} for name, tau, seed in grid]

    answers = Driver(tiny_models / family, model_name=family, num_pages=2).together([(spell([7, 9]), c) for c in cases])

    assert [(a.output_ids, a.nfe, a.rows_asked) for a in answers] == [
        referee.decode([7, 9], case, PlainRule(case)) for case in cases
    ]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cases_with_memory_share_the_forwards_that_they_have_in_common(tiny_models, strategy):
    driver, case = Driver(tiny_models / "llada", model_name="llada"), SMALL | {"decoding_strategy": strategy}
    alone = driver.one("Hello", **case | moody())
    rows = driver.rows

    twins = driver.together([("Hello", case | moody(tau)) for tau in (0.7, 0.7000001, 0.7000002)])

    assert outcomes(twins) == outcomes([alone] * 3) and driver.rows == 2 * rows


UNDO = "import raybench\ndef rule(block): return raybench.Choice([0], block.filled.position)"


@pytest.mark.parametrize("strategy", [*STRATEGIES, "masked"])
def test_a_rule_that_hides_for_ever_ends_at_the_cap_and_a_timed_one_runs_every_forward(tiny_models, tmp_path, strategy):
    if strategy == "masked":
        write_masked_lm(tmp_path, "distilbert")
        driver, prompt, length = Driver(tmp_path, timing=True), Prompt(0, "The quick brown fox", hide=Hide(6, 0)), 6
    else:
        driver = Driver(tiny_models / "llada", model_name="llada", timing=True, decoding_strategy=strategy)
        prompt, length = "Hi", 24

    answer = driver.one(prompt, **SMALL | written(UNDO) | {"buffer_size": 1})

    assert (answer.finish_reason, answer.nfe, driver.forwards) == ("max_nfe_reached", 4 * length, 4 * length)
    assert answer.output_tokens == answer.decode_tokens == 1
    assert [forward for forward in answer.accepted_at if forward] == [4 * length]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_trace_and_tpf_count_each_token_once_at_its_last_acceptance(tiny_models, strategy):
    source = """
import raybench
def rule(block):
    return raybench.Choice([0], remask=[0] if block.step == 3 else [])
"""
    case = SMALL | {"decoding_strategy": strategy, "buffer_size": 1, "max_tokens": 6}

    answer = tiny(tiny_models, "llada").one("Hi", **case | written(source))

    assert answer.accepted_at == [4, 2, 3, 5, 6, 7] and MASK not in answer.output_ids
    assert answer.output_tokens == answer.decode_tokens == 6 and answer.nfe == 7


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("seen = {}\ndef rule(block):\n seen[block.position[0]] = 1\n return [0]", "state in seen, so"),
        ("def rule(block, seen=[]):\n seen.append(1)\n return [0]", "state in rule, so"),
        ("n = 0\ndef rule(block):\n global n\n n += 1\n return [0]", "block.memory"),
        ("def rule(block):\n rule.last = block.token\n return [0]", "block.memory"),
        ("class S:\n n = 0\ndef rule(block):\n S.n += 1\n return [0]", "state in S, so"),
        ("seen = []\ndef rule(block):\n if block.position[0] == 38: seen.append(1)\n return [0]", "state in seen"),
        ("def rule(block, given):\n given.append(1)\n return [0]", "state in rule_args"),
        ("import numpy\nluck = numpy.random.default_rng(0)\ndef rule(block): return [0] * (luck.random() < 2)", "luck"),
        ("import numpy as np\ndef rule(block): return [0] * (np.random.rand() < 2)", "global generator"),
        ("import random\ndef rule(block): return [0] * (block.step < 38 or random.random() < 2)", "block.random"),
        ("import torch\ndef rule(block): return [0] * int(torch.rand(1) < 2)", "global generator"),
        ("import numpy as np\ndef rule(b): return np.random.default_rng().random(len(b.token)) < 0.3", "two ways"),
        (f"def rule(block): return [0] * bool(open({__file__[:-3]!r} + '.json').read())", "with_memory.json, which"),
        ("import numpy\ntry: numpy.load('tau.npy')\nexcept Exception: pass\ndef rule(b): return [0]", "2: the rule"),
        ("import raybench\ndef rule(block): return raybench.Choice([0], [5])", "[5] as remask"),
    ],
)
def test_a_rule_that_cannot_be_trusted_fails_its_own_requests_with_the_fix(tiny_models, source, words):
    case = SMALL | {"buffer_size": 1, "max_tokens": 40}
    arguments = {"given": []} if "given" in source else {}
    innocent = {"accept_rule": "/far/rules.py:other", "source": source + "\ndef other(block): return [0]"}

    work = [(text, case | written(source, **arguments)) for text in ("Hi", "Ho")]
    *broken, sound = tiny(tiny_models, "llada").together([*work, ("Hi", case | innocent)])

    assert [words in (answer.error or "") for answer in broken] == [True, True], broken[0].error
    assert sound.error is None or "tau.npy" in source


@pytest.mark.parametrize(
    "source",
    [
        "import functools\n@functools.cache\ndef half(n): return n // 2\ndef rule(block): return [half(1)]",
        "import numpy as np\ndef rule(block): return [int(np.random.default_rng(1).random())]",
        "def rule(block):\n import colorsys, tomllib\n block.token[:] = 0\n return [0]",
        "import numpy as np\ndef rule(block): return [int(np.float64(1) / 0 < 0)]",
        "def rule(block): return [next(block.memory.setdefault('zeros', (0 for _ in range(99))))]",
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_pure_rule_is_not_taken_for_one_with_hidden_state(tiny_models, source):
    answer = tiny(tiny_models, "llada").one("Hi", **SMALL | {"buffer_size": 1, "max_tokens": 6} | written(source))

    assert answer.accepted_at == [1, 2, 3, 4, 5, 6], answer.error
