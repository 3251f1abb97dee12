"""An error on any rank ends promptly, with its cause. Diffulex alone would wait for ten minutes."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.kit.workbench import first_in_ci
from tests.real_diffulex.test_families import EXACT, TWO_RANKS
from tests.real_diffulex.test_tree import LOOP, WORK, assert_shared, essence

pytestmark = pytest.mark.diffulex

PROMPTLY_S = 120
"""With the start of the ranks, on a busy machine."""


@pytest.fixture
def dream(published):
    return published("dream", **EXACT) | {"block_size": 8, "max_tokens": 40, "max_nfe": 99}


@pytest.mark.parametrize("ranks", first_in_ci([0, 1], [0, 1, 2, 3]), ids=["tp", "tp and dp"])
def test_where_all_ranks_raise_alike_the_loop_takes_over(drive, dream, ranks):
    wide = dream | TWO_RANKS | {"data_parallel_size": len(ranks) // 2}

    loop, broken = drive(
        {"settings": dream | LOOP, "work": WORK[::5]},
        {"settings": wide, "work": WORK[::5], "fault": ["fails_on_ranks", ranks]},
    )

    assert "rank 0 raised ValueError: a layer broke" in broken["audit"]["fallback"]
    assert essence(broken) == essence(loop)


@pytest.mark.parametrize(
    ("rank", "way"),
    first_in_ci((1, {}), (0, {}), (1, LOOP), (0, LOOP)),
    ids=["tree-1", "tree-0", "loop-1", "loop-0"],
)
def test_a_rank_that_raises_alone_ends_the_engine_with_its_cause(drive, dream, rank, way):
    job = {"settings": dream | TWO_RANKS | way, "work": WORK[:1], "fault": ["fails_on_ranks", [rank]]}

    (result,) = drive(job | {"may_raise": True})

    assert "ValueError: a layer broke" in result["raised"].splitlines()[0] and result["seconds"] < PROMPTLY_S


@pytest.mark.full
@pytest.mark.parametrize("error", ["CUDA out of memory", "no such kernel"])
def test_an_error_in_the_first_piece_of_the_logits_leaves_no_rank_waiting(drive, published, error):
    settings = published("dream", dtype="float32") | TWO_RANKS | {"block_size": 32, "buffer_size": 1, "max_nfe": 1}
    work = [(f"Prompt {number}", {}) for number in range(24)]

    (result,) = drive({"settings": settings, "work": work, "fault": ["cannot_score", error]})

    assert [row[-1] for row in essence(result)] == [None] * 24
    if "memory" in error:
        assert_shared(result)
    else:
        assert error in result["audit"]["fallback"]


def test_a_rank_that_cannot_load_its_experts_ends_the_start_with_its_cause(drive, published):
    settings = published("sdar_moe", **EXACT) | TWO_RANKS | {"decoding_strategy": "multi_bd"}
    path = Path(settings["model_path"], "model.safetensors")
    save_file({name: value for name, value in load_file(path).items() if "experts.7.up" not in name}, path)

    (result,) = drive({"settings": settings, "work": WORK[:1], "may_raise": True})

    assert "rank 1 raised ConfigError: the checkpoint gave no values" in result["raised"]
    assert result["seconds"] < PROMPTLY_S
