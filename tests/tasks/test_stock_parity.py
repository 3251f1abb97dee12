"""lm-eval's own generate_until tasks and groups, on made-up rows: our results equal `simple_evaluate`'s."""

import contextlib
import io
import socket
from collections import Counter, defaultdict
from unittest import mock

import datasets
import pytest
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind

from raybench.tasks import catalog, harness
from tests.kit.task_calls import forget_tasks
from tests.kit.workbench import write_lines
from tests.tasks import made_up_rows, referee

pytestmark = [
    pytest.mark.slow,
    pytest.mark.one_core,
    pytest.mark.timeout(3000),
    pytest.mark.usefixtures("tasks_in_process", "offline"),
]

LIMIT = 3
BOOTSTRAP_ITERS = 5
"""On both sides. Hundreds of translation tasks would take minutes with the usual number."""
TRIES_OF_A_MAKE = 4
"""After this many tasks of one make that lm-eval cannot run on our rows, the rest are left out."""
SMALL_GROUP = 4
KNOWN_SCALES = {"truthfulqa_gen": 100, "code2text_go": 100, "gsm8k": 1}
SUBJECTS = "biology,business,chemistry,computer science,economics,engineering,health,history,law,math,other,philosophy"
SUBJECTS += ",physics,psychology"


@pytest.fixture
def offline(monkeypatch):
    """Some task modules download a metric when they are imported. Those cannot be compared here."""

    def refuse(*_, **__):
        raise ConnectionError("this test is offline")

    for name in ("socket.getaddrinfo", "evaluate.load", "nltk.download", "subprocess.check_call"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def family_of(entry):
    return entry.yaml_path.relative_to(catalog.STOCK).parts[0]


def runs_on_files(entry):
    """Not tasks that make their own data, need images, or run the answer through a downloaded metric."""
    if entry is None or entry.kind != Kind.TASK:
        return False
    config = entry.cfg
    needs_more = any(config.get(key) for key in ("custom_dataset", "doc_to_image", "doc_to_audio", "unsafe_code"))
    return (config.get("output_type") or "generate_until") == "generate_until" and not needs_more


def splits_of(config):
    named = [config.get(f"{kind}_split") for kind in ("test", "validation", "training", "fewshot")]
    return set(filter(None, [*named, (config.get("fewshot_config") or {}).get("split")]))


class Comparison:
    def __init__(self, folder):
        self.manager = TaskManager(include_defaults=False)
        self.manager._index = dict(catalog._index(catalog.STOCK))
        self._folder = folder
        self._data = {}
        self._good_shape = {}
        self._further_fields = defaultdict(set)

    def compare(self, name, configs):
        """Our results and scales, or None if lm-eval itself cannot run on any of the made-up rows."""
        family = family_of(self.manager._index[name])
        further = self._further_fields[family]
        shapes = list(dict.fromkeys([self._good_shape.get(family, 0), *range(made_up_rows.SHAPES)]))
        while shapes:
            try:
                found = self._compare(name, *self._made_up(family, configs, shapes[0]))
            except NotRunnable as failure:
                error = failure.__cause__
                missing = error.args[0] if type(error) is KeyError else None
                if isinstance(missing, str) and missing.isidentifier() and missing not in further and len(further) < 30:
                    further.add(missing)
                elif isinstance(error, ImportError | ConnectionError | RuntimeError | SystemExit):
                    return None
                else:
                    shapes.pop(0)
            else:
                self._good_shape[family] = shapes[0]
                return found
        return None

    def _made_up(self, family, configs, shape):
        names = frozenset(self._further_fields[family]).union(*map(made_up_rows.fields_of, configs)) or {"text"}
        key = (family, frozenset(names), frozenset().union(*map(splits_of, configs)), shape)
        if key not in self._data:
            files = {}
            for split in sorted(key[2]):
                path = self._folder / f"{len(self._data)}-{len(files)}.jsonl"
                files[split] = write_lines(path, made_up_rows.rows(family, names, shape, split, SUBJECTS.split(",")))
            tables = {split: datasets.load_dataset("json", data_files=path)["train"] for split, path in files.items()}
            self._data[key] = files, datasets.DatasetDict(tables)
        return self._data[key]

    def _compare(self, name, files, tables):
        model = referee.Replay()
        tables.cleanup_cache_files()
        try:
            # The definition is lm-eval's own, unchanged. Only the hub's answer is made up.
            with mock.patch.object(datasets, "load_dataset", lambda *_, **__: tables):
                expected = referee.theirs(model, name, self.manager, limit=LIMIT, bootstrap_iters=BOOTSTRAP_ITERS)
        except (Exception, SystemExit) as error:
            raise NotRunnable from error
        forget_tasks(keep_index=True)
        sweep = {"dataset_name": name, "dataset_data_files": files, "dataset_limit": LIMIT}
        return referee.assert_equal(sweep, model, expected)


class NotRunnable(Exception):
    pass


def make_of(entry):
    """Equal for tasks that differ only in their wording and their data."""
    config = entry.cfg
    filters = [[step.get("function") for step in ensemble["filter"]] for ensemble in config.get("filter_list") or ()]
    code = [str(config.get(key)).rpartition("/")[2] for key in ("process_results", "metric_list")]
    return family_of(entry), *code, str(filters), bool(config.get("num_fewshot")), bool(config.get("gen_prefix"))


def members_of(name, index):
    entry = index.get(name)
    if entry is None or entry.kind in (Kind.TASK, Kind.PY_TASK):
        return [entry]
    items = sorted(entry.tags) if entry.kind == Kind.TAG else entry.cfg.get("task") or ()
    return [leaf for item in items for leaf in members_in(item, index)]


def members_in(item, index):
    if isinstance(item, str):
        return members_of(item, index)
    if "group" in item and item["group"] not in index:
        return [leaf for inner in item.get("task") or () for leaf in members_in(inner, index)]
    return members_of(item.get("group") or item.get("task"), index)


@pytest.mark.parametrize(
    ("takes_all", "least"),
    [
        (False, {"tasks": 100, "groups": 2, "makes": 100}),
        pytest.param(True, {"tasks": 3500, "groups": 100, "makes": 100}, marks=pytest.mark.full),
    ],
    ids=["one of each make", "all"],
)
def test_stock_tasks_and_groups_that_take_made_up_rows_have_lm_evals_results(
    tmp_path, record_property, monkeypatch, takes_all, least
):
    monkeypatch.setattr(harness, "_BOOTSTRAP_ITERS", BOOTSTRAP_ITERS)
    comparison = Comparison(tmp_path)
    index = dict(comparison.manager._index)
    members = {name: members_of(name, index) for name, entry in index.items() if entry.kind != Kind.TAG}
    candidates = [name for name, found in members.items() if found and all(map(runs_on_files, found))]
    if not takes_all:
        candidates = [name for name in candidates if len(members[name]) <= SMALL_GROUP]
    compared, differences, failures, peaks = {}, {}, Counter(), defaultdict(float)
    done_makes = set()

    # The largest groups come first, since each stands for its tasks and the groups within it.
    for name in sorted(candidates, key=lambda name: (index[name].kind != Kind.GROUP, -len(members[name]))):
        make = (index[name].kind, make_of(members[name][0]))
        is_wanted = takes_all or make not in done_makes or name in KNOWN_SCALES
        if name in compared or failures[make] >= TRIES_OF_A_MAKE or not is_wanted:
            continue
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                found = comparison.compare(name, [entry.cfg for entry in members[name]])
        except Exception as error:
            differences[name] = f"{type(error).__name__}: {error}"[:500]
            continue
        failures[make] = 0 if found else failures[make] + 1
        if found:
            done_makes.add(make)
        for part, (score, scale) in (found or {}).items():
            compared[part] = scale
            if score is not None and abs(score) > 1.001 * (scale or 0):
                differences[part] = f"it scores {score} on a scale of {scale}"
            peaks[scale, family_of(index[name])] = max(peaks[scale, family_of(index[name])], score or 0)

    tasks = [index[name] for name in compared if name in index and index[name].kind != Kind.GROUP]
    counts = {"tasks": len(tasks), "groups": len(compared) - len(tasks), "makes": len(set(map(make_of, tasks)))}
    counts["candidates"] = sum(index[name].kind != Kind.GROUP for name in candidates)
    record_property("compared", counts)
    print(counts, "Left out:", Counter(family_of(index[name]) for name in candidates if name not in compared))
    assert not differences, "\n".join(f"{name}: {text}" for name, text in differences.items())
    assert all(counts[kind] >= number for kind, number in least.items()), counts
    assert [family for (scale, family), peak in peaks.items() if scale == 100 and 0 < peak <= 1] == []
    assert {name: compared[name] for name in KNOWN_SCALES} == KNOWN_SCALES
