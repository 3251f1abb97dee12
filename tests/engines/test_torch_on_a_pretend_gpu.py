from unittest import mock

import pytest
import torch

from raybench.engines import Seat
from raybench.engines.torch import attention
from tests.engines.torch_kit import Driver, outcomes
from tests.kit import pretend_gpu
from tests.kit.make_tiny_models import VOCAB

SHORT = {"decoding_strategy": "multi_bd", "block_size": 8, "buffer_size": 2, "max_tokens": 24, "max_nfe": 4}
WORK = [
    ("Hi", {}),
    ("Sixteen letters.", {"accept_rule": "entropy_bound", "rule_args.gamma": 1}),
    ("Hi", {"temperature": 1}),
]


@pytest.mark.parametrize("family", ["dream", "sdar", "llada"])
def test_no_tensor_is_left_on_the_host_and_the_answers_are_the_cpus(published, family):
    settings = published(family, vocabulary=VOCAB) | SHORT
    expected = outcomes(Driver(**settings).together(WORK))

    with pretend_gpu.for_the_torch_backend() as gpu:
        answers = Driver(seat=Seat(device="gpu"), **settings).together(WORK)

    assert outcomes(answers) == expected and gpu.waits > 0


def test_a_mask_that_is_left_on_the_host_is_caught(published):
    visible = attention._visible
    on_the_host = mock.patch.object(attention, "_visible", lambda node, _: visible(node, torch.device("cpu")))

    with pretend_gpu.for_the_torch_backend(), on_the_host, pytest.raises(RuntimeError, match="left on the host"):
        Driver(seat=Seat(device="gpu"), **published("dream", vocabulary=VOCAB) | SHORT).together(WORK)
