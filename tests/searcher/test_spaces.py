"""The `search` section, checked by `plan` with no engine."""

import pytest

import raybench
from raybench.searcher.samplers import Result, sampler_for
from raybench.searcher.settings import read_search

SIMULATED = {"engine": {"backend": "simulated"}, "eval": {"dataset_name": "infill"}}


def planned(tmp_path, space, budget=None, overrides=None, **rest):
    content = {**SIMULATED, "search": {"space": space, "sampler": "random", "budget": budget}, **rest}
    return raybench.plan(raybench.load_sweep(content, overrides), tmp_path / "store")


def values(plan, name):
    return [row["params"][name] for row in plan]


def test_a_space_means_the_same_as_a_mapping_as_text_and_as_tunes_objects(tmp_path):
    from ray import tune

    written = {
        "accept_threshold": ("uniform", 0.5, 0.9),
        "temperature": ("loguniform", 0.001, 1),
        "add_block_threshold": ("quniform", 0.1, 0.7, 0.1),
        "buffer_size": ("randint", 1, 4),
        "block_size": ("choice", [8, 16]),
        "max_tokens": ("grid_search", [32, 64]),
    }
    spaces = [
        {name: {kind: given if len(given) > 1 else given[0]} for name, (kind, *given) in written.items()},
        {name: f"tune.{kind}({str(given)[1:-1]})" for name, (kind, *given) in written.items()},
        {name: getattr(tune, kind)(*given) for name, (kind, *given) in written.items()},
    ]

    plan, *others = (planned(tmp_path, space, {"trials": 120}) for space in spaces)

    assert all(other.cases == plan.cases for other in others)
    assert values(plan, "max_tokens") == [32, 64] * 60
    assert all(0.5 <= value <= 0.9 for value in values(plan, "accept_threshold"))
    assert 0.01 < sorted(values(plan, "temperature"))[60] < 0.1
    assert set(values(plan, "add_block_threshold")) == {0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7}
    assert set(values(plan, "buffer_size")) == {1, 2, 3}


def test_a_small_space_is_tried_whole_with_its_reference_and_without_what_is_excluded(tmp_path):
    space = {"accept_threshold": {"quniform": [0.45, 0.8, 0.1]}}

    plan = planned(tmp_path, space, reference={"accept_threshold": 1.0}, exclude=[{"accept_threshold": 0.6}])

    assert values(plan, "accept_threshold") == [0.5, 0.7, 0.8, 1.0]
    assert [row["reference"] for row in plan] == [False, False, False, True]


def test_an_override_fixes_a_searched_field(tmp_path):
    space = {"accept_threshold": {"choice": [0.5, 0.6]}, "block_size": {"choice": [8, 16]}}

    plan = planned(tmp_path, space, overrides={"block_size": 4})

    assert [row["engine_kwargs"]["block_size"] for row in plan] == [4, 4]


def test_proposals_that_the_backend_refuses_are_skipped_unless_all_are(tmp_path):
    engine = {"backend": "torch", "model_path": "some/model"}

    plan = planned(tmp_path, {"tensor_parallel_size": {"choice": [1, 2]}}, engine=engine)

    assert values(plan, "tensor_parallel_size") == [1]
    assert any("skipped" in notice for notice in plan.notices)
    with pytest.raises(raybench.ConfigError, match=r"no point of the space can run.*tensor_parallel_size"):
        planned(tmp_path, {"tensor_parallel_size": {"choice": [2, 4]}}, engine=engine)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("space: {accept_threshold: {uniform: [0.9, 0.5]}}", "range of accept_threshold is empty"),
        ("space: {accept_threshold: {quniform: [0.51, 0.59, 0.1]}}", "is empty.*multiples of q"),
        ("space: {buffer_size: {randint: [2, 2]}}", "is empty.*upper is left out"),
        ("space: {buffer_size: {choice: []}}", "is empty"),
        ("space: {accept_threshold: {uniform: [0.5, 1.5]}}", "is 1.5.*Narrow it"),
        ("space: {accept_threshold: {uniform: [0,5, 0,9]}}", "decimal comma"),
        ("space: {block_size: {uniform: [8, 32]}}", "use randint"),
        ("space: {block_size: {choice: [8, 0]}}", "block_size is 0"),
        ("space: {temperature: {loguniform: [0, 1]}}", "above 0"),
        ("space: {accept_threshold: {unifrom: [0, 1]}}", "Did you mean 'uniform'"),
        ("space: {acept_threshold: {uniform: [0, 1]}}", "Did you mean 'accept_threshold'"),
        ("space: {block_size: [8, 16]}", r"\{choice: \[8, 16\]\}"),
        ("space: {block_size: 'choice(sizes)'}", "plain values"),
        ("space: {max_tokens: {choice: [8]}}", "already an axis"),
        ("accept_threshold: {uniform: [0, 1]}", "under `space`"),
        ("trials: 5", "under `budget`"),
        ("budget: {samples: 0}", "samples is 0"),
        ("within: -1", "within is -1"),
        ("confirm: 1", "confirm is 1"),
        ("sampler: tpee", "Did you mean 'tpe'"),
        ("{front: true, within: 1}", "two questions"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    path = tmp_path / "sweep.yaml"
    path.write_text(f"backend: simulated\ngrid: {{max_tokens: [8]}}\nsearch:\n  {line}\n")

    with pytest.raises(raybench.ConfigError, match=f"sweep.yaml:4: .*{message}"):
        raybench.plan(path, tmp_path / "store")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ({"timing": True}, {}, "cannot be raced"),
        ({"grid": {"block_size": [8, 16]}}, {"budget": {"samples": 7}}, "too small to decide.*takes 8 samples"),
        ({"grid": {"task_args.seed": [0]}, "include": [{"block_size": 8, "dataset_limit": 5}]}, {}, "same documents"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_anything_is_stored(tmp_path, content, arguments, message):
    with pytest.raises(raybench.ConfigError, match=message):
        raybench.search(SIMULATED | content, tmp_path / "store", **arguments)

    assert not (tmp_path / "store").exists()


def test_running_a_space_that_was_never_searched_says_what_to_do(tmp_path):
    with pytest.raises(raybench.ConfigError, match="Use `raybench search`"):
        raybench.run(SIMULATED | {"search": {"space": {"accept_threshold": "uniform(0, 1)"}}}, tmp_path / "store")


@pytest.mark.parametrize("name", ["tpe", "nsga2"])
def test_a_sampler_moves_towards_what_it_is_told_is_good(name):
    content = SIMULATED | {"search": {"space": {"accept_threshold": "uniform(0, 1)"}, "sampler": name}}
    sampler = sampler_for(read_search(raybench.load_sweep(content)))

    distances = []
    for _ in range(4):
        trials = [sampler.ask() for _ in range(16)]
        distances.append([abs(trial.config["accept_threshold"] - 0.2) for trial in trials])
        for trial, distance in zip(trials, distances[-1], strict=True):
            sampler.tell(trial, Result(-distance, 0, 0, 0))

    assert sorted(distances[-1])[8] < sorted(distances[0])[8] / 2
