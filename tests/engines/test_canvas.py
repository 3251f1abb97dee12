"""The strategies on a canvas, against traces of Fast-dLLM's own code and against a plain decoder."""

import collections
import itertools
import json
import random

import pytest

from raybench.config.strategies import ON_A_CANVAS
from raybench.engines.decoding.schedule import dream_quotas
from raybench.engines.torch.kv_cache import SlotPool
from raybench.tasks.sums import problem
from tests.engines.torch_kit import GOLDEN, MASK, Driver, outcomes, spell, tiny
from tests.kit.canvas_referee import Referee, quota

BOTH = pytest.mark.parametrize("family", ["dream", "llada"])
SMALL = {"block_size": 8, "max_tokens": 24}
SCHEDULE = {"accept_rule": "schedule"}


def recorded(family):
    traces = map(json.loads, (GOLDEN.with_name("golden_canvas") / f"{family}.jsonl").read_text().splitlines())
    for trace in traces:
        arguments = {f"rule_args.{name}": value for name, value in trace["engine"].pop("rule_args", {}).items()}
        yield spell(trace["prompt_ids"]), trace["engine"] | trace["sampling"] | arguments, trace


def random_cases(family, seed, count):
    rng = random.Random(seed)
    prompts = [rng.choices(range(97), k=length) for length in (1, 7, 18)]
    for _ in range(count):
        case = {"model_name": family, "decoding_strategy": rng.choice(ON_A_CANVAS), "max_tokens": 24}
        case |= {"block_size": rng.choice((1, 4, 8, 12, 24)), "ignore_eos": rng.random() < 0.3}
        if rng.random() < 0.5:
            case["accept_threshold"] = rng.choice((0.0, 0.3, 0.5, 0.7, 0.9))
        else:
            steps = 24 // case["block_size"] * rng.choice((1, 2, 3, 5, 8))
            case |= SCHEDULE | {
                "rule_args.steps": steps,
                "rule_args.by": rng.choice(("confidence", "margin", "entropy")),
            }
        yield rng.choice(prompts), case | ({"top_p": 0.95} if rng.random() < 0.2 else {})


@pytest.mark.parametrize(("family", "count"), [("dream", 120), ("llada", 121)])
def test_tokens_and_nfe_equal_the_traces_recorded_from_fast_dllm(tiny_models, family, count):
    traces = list(recorded(family))
    work = [(prompt, case | {"ignore_eos": whole}) for prompt, case, _ in traces for whole in (False, True)]

    answers = tiny(tiny_models, family).together(work)

    assert len(traces) == count
    expected = [(trace[part], trace["nfe"]) for _, _, trace in traces for part in ("output_ids", "canvas")]
    assert [(answer.output_ids, answer.nfe) for answer in answers] == expected


@BOTH
@pytest.mark.parametrize("cache", [{}, {"num_pages": 3, "max_num_reqs": 3}])
def test_random_cases_in_one_grid_equal_a_plain_decoder_that_takes_each_alone(tiny_models, family, cache):
    work, referee = list(random_cases(family, len(cache), 40)), Referee(tiny_models / family, 100)

    answers = Driver(tiny_models / family, model_name=family, **cache).together([(spell(p), c) for p, c in work])

    assert [(a.output_ids, a.nfe, a.rows_asked) for a in answers] == [referee.decode(*each) for each in work]


@BOTH
def test_each_distinct_forward_runs_once_across_rules_strategies_and_block_sizes(tiny_models, family):
    rules = [SCHEDULE, {"accept_threshold": 0.4}, {"accept_threshold": 0.8}]
    shapes = [*itertools.product(ON_A_CANVAS, [8]), ("full", 4), ("full", 12)]
    common = {"model_name": family, "max_tokens": 24, "ignore_eos": True}
    cases = [common | rule | {"decoding_strategy": name, "block_size": size} for name, size in shapes for rule in rules]
    referee, driver = Referee(tiny_models / family, 100), Driver(tiny_models / family, model_name=family)
    asked = sum(referee.decode([40, 41, 42], case).rows for case in cases)

    driver.together([(spell([40, 41, 42]), case) for case in cases])

    assert driver.rows == sum(referee.distinct.values()) < asked == driver.engine.stats().rows_asked


@pytest.mark.parametrize("cap", [None, 120])
def test_a_schedule_stops_once_the_answer_is_final_and_counts_every_forward(cap):
    prompt = f"Question: {problem(random.Random(0))['question']}\nAnswer:"
    case = SCHEDULE | {"decoding_strategy": "dual_cache", "max_tokens": 128, "max_nfe": cap}
    drivers = [Driver("raybench/sums-full", model_name="llada", timing=is_timed) for is_timed in (False, True)]

    quick, timed = (driver.one(prompt, **case) for driver in drivers)

    assert outcomes([quick]) == outcomes([timed]) and quick.accepted_at == timed.accepted_at
    assert drivers[0].forwards < drivers[1].forwards == timed.nfe == (cap or 128)
    assert drivers[1].rows == timed.rows_asked == quick.rows_asked


@pytest.mark.parametrize("strategy", ON_A_CANVAS)
def test_a_timed_case_runs_also_the_forwards_that_accept_nothing(tiny_models, strategy):
    driver = Driver(tiny_models / "dream", timing=True, decoding_strategy=strategy, **SMALL | SCHEDULE)

    answers = driver.together([("Same", {"rule_args.steps": 48})] * 2)

    assert driver.forwards == 96 == sum(answer.nfe for answer in answers)


def test_dreams_quotas_round_as_torch_does():
    for masks, steps in itertools.product((7, 32, 100, 256, 512, 1000), (1, 2, 3, 8, 16, 37, 64, 128, 256, 512)):
        expected, left = [], masks
        while left:
            expected.append(quota(True, len(expected), steps, left, masks))
            left -= expected[-1]
        assert list(dream_quotas(masks, steps, False)) == expected


def test_max_nfe_ends_a_canvas_with_its_masks_and_a_short_last_block_is_filled(tiny_models):
    driver, case = (
        tiny(tiny_models, "llada"),
        SMALL | SCHEDULE | {"decoding_strategy": "dual_cache", "ignore_eos": True},
    )

    capped, ragged = driver.one("Hi", max_nfe=10, **case), driver.one("Hi", **case | {"max_tokens": 21})

    assert (capped.nfe, capped.output_tokens, capped.finish_reason) == (10, 10, "max_nfe_reached")
    assert (ragged.nfe, ragged.output_tokens, ragged.finish_reason) == (21, 21, "max_new_tokens_reached")


@pytest.mark.parametrize("strategy", ON_A_CANVAS)
def test_any_rule_works_on_a_canvas(tiny_models, strategy):
    driver, case = tiny(tiny_models, "llada"), SMALL | {"decoding_strategy": strategy, "ignore_eos": True}
    last = {"accept_rule": "rules.py:last", "source": "def last(block): return [block.position.argmax()]"}

    scheduled = driver.one("Hi", **case | SCHEDULE | {"rule_args.steps": 12, "rule_args.by": "entropy"})
    surest = driver.one("Hi", **case | {"accept_rule": "top_k", "rule_args.k": 2, "rule_args.by": "entropy"})

    assert outcomes([surest]) == outcomes([scheduled])
    assert driver.one("Hi", **case | last).accepted_at == [low + 8 - step for low in (0, 8, 16) for step in range(8)]


@BOTH
def test_a_sample_follows_its_seed_in_any_batch(tiny_models, family):
    driver, drawn = tiny(tiny_models, family), SMALL | SCHEDULE | {"temperature": 0.8, "top_p": 0.9, "ignore_eos": True}
    work = [("Hello", drawn | {"decoding_strategy": name, "seed": seed}) for name in ON_A_CANVAS for seed in (1, 1, 2)]

    together = outcomes(driver.together(work))

    assert together == outcomes(driver.alone(work))
    assert together[0] == together[1] != together[2]


@BOTH
def test_the_temperature_changes_dreams_confidence_and_only_lladas_candidate(tiny_models, family):
    logits, _ = Referee(tiny_models / family, 100).forward([40, MASK], 0, 2, None)
    row = logits[0 if family == "dream" else 1]
    chances = (row / 2).softmax(0)
    case = {"decoding_strategy": "full", "max_tokens": 1, "temperature": 2.0, "ignore_eos": True}

    answers = tiny(tiny_models, family).together([(spell([40]), case | {"seed": seed}) for seed in range(600)])

    tokens = [answer.output_ids[0] for answer in answers]
    expected = (chances if family == "dream" else row.softmax(0))[tokens].tolist()
    assert [answer.confidence[0] for answer in answers] == pytest.approx(expected, rel=1e-3)
    likeliest = int(chances.argmax())
    assert collections.Counter(tokens)[likeliest] / 600 == pytest.approx(float(chances.max()), abs=0.06)
    assert float(row.softmax(0).max() - chances.max()) > 0.12


@pytest.mark.parametrize("strategy", ["full", "multi_bd"])
def test_a_small_top_p_leaves_one_token_to_draw(tiny_models, strategy):
    driver, case = tiny(tiny_models, "dream"), SMALL | {"decoding_strategy": strategy, "buffer_size": 1}

    cut = driver.one("Hello", temperature=1.0, top_p=1e-6, **case)

    assert outcomes([cut]) == outcomes([driver.one("Hello", accept_threshold=0.0, **case)])
    assert set(cut.confidence) - {None} == {1.0}


def test_long_prompts_on_long_canvases_take_turns_within_the_bound_on_the_cache(monkeypatch):
    slots, allot = [], SlotPool.allot
    monkeypatch.setattr(SlotPool, "allot", lambda pool, node: allot(pool, node) or slots.append(len(pool.tensors[0])))
    driver = Driver("raybench/sums-full", model_name="llada", max_tokens=512, max_nfe=2, num_pages=100)
    cases = [{"decoding_strategy": name} for name in ("prefix_cache", "dual_cache")]

    answers = driver.together([(f"{number}" + " 7" * 999, case) for number in range(4) for case in cases])

    assert {(answer.input_tokens, answer.nfe) for answer in answers} == {(1000, 2)}
    assert 1512 < max(slots) <= 100 * 32


def test_a_prompt_that_leaves_no_room_for_the_canvas_is_refused(tiny_models):
    answer = tiny(tiny_models, "llada").one("x" * 30, decoding_strategy="full", max_tokens=32, max_model_len=60)

    assert answer.permanent and "30 tokens and a canvas of 32 are over the limit of 60" in answer.error
