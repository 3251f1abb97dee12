from unittest import mock

import pytest
import torch

from raybench.engines import Seat
from raybench.engines.torch import attention
from tests.engines.torch_kit import Driver, outcomes
from tests.kit import pretend_gpu
from tests.kit.make_tiny_models import VOCAB

SHORT = {"decoding_strategy": "multi_bd", "block_size": 8, "buffer_size": 2, "max_tokens": 24, "max_nfe": 4}
CACHED = {"decoding_strategy": "dual_cache"}
WORK = [
    ("Hi", {}),
    ("Sixteen letters.", {"accept_rule": "entropy_bound", "rule_args.gamma": 1}),
    ("Hi", {"temperature": 1}),
    ("Hi", {"temperature": 1, "top_p": 0.9}),
]


@pytest.mark.parametrize("family", ["dream", "sdar", "llada"])
def test_no_tensor_is_left_on_the_host_and_the_answers_are_the_cpus(published, family):
    settings = published(family, vocabulary=VOCAB) | SHORT
    work = WORK if family == "sdar" else [*WORK, *((text, case | CACHED) for text, case in WORK)]
    expected = outcomes(Driver(**settings).together(work))

    with pretend_gpu.for_the_torch_backend() as gpu:
        answers = Driver(seat=Seat(device="gpu"), **settings).together(work)

    assert outcomes(answers) == expected and gpu.waits > 0


def test_indices_that_are_left_on_the_host_are_caught(published):
    on_the_host = mock.patch.object(attention, "on_device", lambda indices, _: torch.as_tensor(indices))

    with pretend_gpu.for_the_torch_backend(), on_the_host, pytest.raises(RuntimeError, match="left on the host"):
        Driver(seat=Seat(device="gpu"), **published("dream", vocabulary=VOCAB) | SHORT).together(WORK)


@pytest.mark.parametrize("strategy", ["multi_bd", "dual_cache"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_more_requests_add_no_wait_and_no_call_but_their_own_draw(tiny_models, strategy, temperature):
    def second_step(requests):
        with pretend_gpu.for_the_torch_backend() as gpu:
            driver = Driver(tiny_models / "dream", Seat(device="gpu"), **SHORT | {"decoding_strategy": strategy})
            driver.together([("x" * 150, {"temperature": 1})] * 8)  # so that the cache need not grow later
            for number in range(requests):
                prompt = chr(65 + number) + "x" * (number % 2 * 8 + 3)
                driver.submit(number, prompt, {"temperature": temperature, "buffer_size": 1, "accept_threshold": 1})
            driver.engine.step()
            gpu.calls = gpu.waits = 0
            driver.engine.step()
        return gpu.calls, gpu.waits

    (few_calls, few_waits), (calls, waits) = second_step(2), second_step(24)

    assert waits == few_waits == 2
    assert calls - few_calls == 22 * temperature
