import pytest

from raybench import records
from raybench.records import Hide, Prompt
from tests.engines.torch_kit import FAMILIES, MASK, TRACES, Driver, equal_cases, outcomes, random_work, spell, tiny

GRID = [
    {"accept_threshold": accept, "block_size": block, "buffer_size": buffer, "max_tokens": 40, "max_nfe": 500}
    for accept in (0.5, 0.55, 0.9, 0.95)
    for block in (4, 8)
    for buffer in (1, 2)
]


def test_all_golden_traces_are_here():
    assert len(TRACES) == 527
    assert {trace["model"] for trace in TRACES} == set(FAMILIES)


@pytest.mark.parametrize("how", ["alone", "together"])
@pytest.mark.parametrize("family", FAMILIES)
def test_answers_equal_the_traces_recorded_from_diffulex(tiny_models, family, how):
    traces = [trace for trace in TRACES if trace["model"] == family]
    work = [(spell(trace["prompt_ids"]), trace["engine"] | trace["sampling"]) for trace in traces]

    answers = getattr(tiny(tiny_models, family), how)(work)

    assert outcomes(answers) == [(trace["output_ids"], trace["nfe"], trace["finish_reason"]) for trace in traces]
    for answer, trace in zip(answers, traces, strict=True):
        real = [token for token in trace["output_ids"] if token != MASK]
        assert (answer.text, answer.output_tokens) == (spell(real), len(real))
        assert answer.input_tokens == len(trace["prompt_ids"])
        assert (answer.decode_tokens, answer.decode_nfe) == (sum(trace["accepted_per_forward"][1:]), trace["nfe"] - 1)
        assert (answer.first_token_at is not None) == any(trace["accepted_per_forward"])


@pytest.mark.parametrize(("seed", "family"), [(0, "dream"), (1, "sdar"), (2, "stable_diffcoder")])
def test_cases_that_the_planner_calls_equal_get_equal_answers_alone(published, seed, family):
    settings = published(family, dtype="float32", vocabulary=104) | {"decoding_strategy": "multi_bd", "block_size": 8}
    driver = Driver(**settings, **{"backend_args.share_forwards": False})

    for group in equal_cases(settings | {"backend": "torch"}, seed):
        first, *others = outcomes(driver.together(group))
        assert others == [first] * len(others), group


def test_cases_share_forwards_and_keep_their_own_answers(tiny_models):
    driver = Driver(tiny_models / "dream")
    work = [("What is 2 + 3?", case) for case in GRID]
    alone = driver.alone(work)
    rows_alone = driver.rows

    assert outcomes(driver.together(work)) == outcomes(alone)
    assert driver.rows - rows_alone < 0.8 * rows_alone < 0.8 * driver.engine.stats().rows_asked / 2


@pytest.mark.parametrize("off", [{"timing": True}, {"backend_args.share_forwards": False}])
def test_timed_and_unshared_requests_run_every_forward(tiny_models, off):
    driver = Driver(tiny_models / "dream", **off)

    answers = driver.together([("Same", GRID[0])] * 3)

    assert driver.forwards == sum(answer.nfe for answer in answers)


def test_a_late_case_reuses_the_scores_of_blocks_whose_cache_has_gone(tiny_models):
    driver = Driver(tiny_models / "llada", model_name="llada", **{"backend_args.share_memory_mb": 0})
    driver.submit(0, "Late", GRID[-1])
    answers = [answer for _ in range(5) for answer in driver.engine.step()]
    driver.submit(1, "Late", GRID[-1])
    while len(answers) < 2:
        answers += driver.engine.step()

    assert outcomes(answers[:1]) == outcomes(answers[1:])
    assert driver.forwards <= answers[0].nfe


def test_share_memory_mb_keeps_the_blocks_that_no_case_stands_on(tiny_models):
    def rows_of_a_late_case(megabytes):
        driver = Driver(tiny_models / "llada", model_name="llada", **{"backend_args.share_memory_mb": megabytes})
        driver.submit(0, "Hi", GRID[-1] | {"max_nfe": 500, "max_tokens": 200, "ignore_eos": True})
        for _ in range(20):
            driver.engine.step()
        driver.submit(1, "Hi", GRID[-1] | {"add_block_threshold": 0.0, "buffer_size": 4, "max_nfe": 6})
        while not driver.engine.step():
            pass
        return driver.rows

    assert rows_of_a_late_case(1) < rows_of_a_late_case(0)


@pytest.mark.parametrize("limit", [{"max_num_reqs": 2}, {"max_num_batched_tokens": 8}])
def test_a_step_keeps_to_the_batch_limits_and_the_oldest_documents(tiny_models, limit):
    driver = Driver(tiny_models / "dream", block_size=4, buffer_size=1, max_nfe=1, **limit)
    for request_id, prompt in enumerate("abcde"):
        driver.submit(request_id, prompt, {})

    assert [[answer.request_id for answer in driver.engine.step()] for _ in range(3)] == [[0, 1], [2, 3], [4]]


def test_sampling_follows_the_seed_and_not_the_batch(tiny_models):
    driver = tiny(tiny_models, "dream")
    work = [("Hello", GRID[0] | {"temperature": 1.0, "seed": seed, "ignore_eos": True}) for seed in (1, 1, 2, 2**64)]
    work += random_work(0, 4)

    together = outcomes(driver.together(work))

    assert together == outcomes(driver.alone(work))
    assert together[0] == together[1] != together[2] != together[3]


def test_a_tiny_temperature_draws_the_greedy_token(tiny_models):
    driver, case = tiny(tiny_models, "llada"), GRID[0] | {"accept_threshold": 0.0}

    assert driver.one("Hello", temperature=1e-300, **case).output_ids == driver.one("Hello", **case).output_ids


def test_sdar_ignores_accept_threshold_unless_told_otherwise(tiny_models):
    driver = tiny(tiny_models, "sdar")
    lifted = {"backend_args.sdar_fixed_threshold": False}
    cases = [{"accept_threshold": 0.2}, {"accept_threshold": 0.95} | lifted, {"accept_threshold": 0.2} | lifted]

    fixed, high, low = outcomes(driver.together([("Hello", GRID[0] | case) for case in cases]))

    assert fixed == high != low


@pytest.mark.parametrize("buffer", [1, 4])
def test_exact_length_gives_max_tokens_real_tokens(tiny_models, buffer):
    case = {"block_size": 8, "buffer_size": buffer, "max_tokens": 21, "ignore_eos": True}

    answer = tiny(tiny_models, "dream").one("Hello", exact_length=True, **case)

    assert (len(answer.output_ids), answer.output_tokens, answer.finish_reason) == (21, 21, records.MAX_TOKENS)
    assert answer.nfe == max(answer.accepted_at), "it ends with the last token that it keeps"
    assert answer.decode_tokens == sum(forward > 1 for forward in answer.accepted_at)


def test_prompts_that_cannot_be_served_are_named_and_the_rest_finish(tiny_models):
    work = [("x" * 64, {"max_model_len": 64}), ("x" * 1024, {}), ("", {}), (Prompt(0, "abc", hide=Hide(1, 0)), {})]

    *refused, served = tiny(tiny_models, "dream").together([*work, ("x" * 63, {"max_model_len": 64})])

    for answer, words in zip(refused, ("limit of 64", "limit of 1024", "empty prompt", "masked LM"), strict=True):
        assert words in answer.error
        assert answer.permanent
    assert served.finish_reason == records.MAX_MODEL_LEN


def test_the_cpu_reports_no_peak_memory(tiny_models):
    engine = tiny(tiny_models, "dream").engine
    engine.reset()

    assert engine.stats().peak_memory_bytes is None
