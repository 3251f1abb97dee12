"""Resolving points into checked cases."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from raybench.config import fields, targets
from raybench.config.axes import check_size
from raybench.config.points import Point
from raybench.config.settings import Settings
from raybench.config.sweep import Sweep
from raybench.engines import contradictions
from raybench.engines.protocol import Backend, SettingError
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing, suggest
from raybench.keys import text_key
from raybench.planner import case as keys
from raybench.planner import grid, performance, references
from raybench.planner.accept_rules import AcceptRules
from raybench.planner.case import Case
from raybench.planner.tasks import Tasks
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Leaf, Loaded, TaskError, TaskMissing, TaskRef, TaskSpec

_ONLY_WHEN_SAMPLING = frozenset({"top_p", "top_k", "min_p", "typical_p", "seed"})
_TWO_TARGETS = "one case is given two targets. Keep one, or give each its own job_name."


@dataclass(slots=True)
class GroupCase:
    """An lm-eval group's score over the cases of one point. It generates nothing."""

    case: Case
    """Stands for the group in its row: it has the group's id, name and target."""
    members: list[Case]

    @property
    def case_id(self) -> str:
        return self.case.case_id

    @property
    def ref(self) -> TaskRef:
        return self.case.ref


class Planner:
    """With `lenient`, what this machine lacks is a notice instead of an error.

    `special_tokens` and `rule_sources` are an earlier planner's, for scoring again where the files may be gone.
    """

    def __init__(
        self,
        sweep: Sweep,
        pool: TaskPool,
        *,
        shortcuts: bool = True,
        lenient: bool = False,
        versions: dict[str, str] | None = None,
        special_tokens: dict[str, Any] | None = None,
        rule_sources: dict[str, str] | None = None,
    ) -> None:
        self.sweep = sweep
        self.cases: dict[str, Case] = {}
        self.groups: dict[str, GroupCase] = {}
        self.notices: dict[str, None] = dict.fromkeys(sweep.notices)
        self._tasks = Tasks(pool, self.notices, lenient=lenient, special_tokens=special_tokens)
        self.special_tokens = self._tasks.special_tokens
        self.rules = AcceptRules(sweep, rule_sources)
        self._shortcuts = shortcuts
        self._lenient = lenient
        self._versions = versions or {}
        self._backends: dict[str, tuple[Backend, frozenset[str]]] = {}
        self._subjects: dict[tuple[Any, ...], tuple[TaskRef, tuple[Any, ...], dict[str, Case]]] = {}
        """For each task and model: one copy of both for all its cases, and the first case of each behaviour."""
        self._engine_keys: dict[str, str] = {}
        self._inputs: dict[str, tuple[str | None, dict[str, str] | None]] = {}
        """For each engine, the key of its files and the versions of its program."""
        self._asked_as: dict[str, set[str]] = {}
        """The groups and tags through which each case was asked for."""
        self._of_its_task: dict[str, set[str]] = {}
        """The settings that `per_task` gave each case."""
        self._common = Settings(sweep.common.values)

    def add_grid(self) -> list[Case]:
        """The sweep's own cases: its grid and what it includes."""
        points = math.prod(len(axis.rows) for axis in self.sweep.axes)
        for values, included in grid.expand(self.sweep, self.notices):
            tasks = len(self.add(values, included))
            if tasks > 1 and included is None and "dataset_name" not in values:
                check_size(points * tasks, grid.place_of(self.sweep, ("dataset_name",), None))
        self.check_per_task()
        self.mark_reference()
        self._explain_equivalents()
        return list(self.cases.values())

    def add(self, values: dict[str, Any], included: Point | None = None) -> list[Case]:
        """The cases of one point, one for each task. A point that was added before gives the same objects."""
        names = fields.task_names(values.get("dataset_name", self._common["dataset_name"]))
        if not names:
            raise self._placed(TaskError("dataset_name is empty. Name at least one task."), included)
        return [case for name in names for case in self._cases_of(name, values, included)]

    def _resolve(self, name: str, values: dict[str, Any], included: Point | None) -> tuple[TaskSpec, Settings]:
        settings = Settings(self._common)
        settings.update(values)
        if not targets.FIELDS.isdisjoint(settings):
            self.notices.update(dict.fromkeys(performance.resolve(settings)))
        if settings["lora_path"] and not settings["use_lora"]:
            self._leave_adapter_out(settings)
        backend, _ = self._backend(settings["backend"])
        return self._tasks.spec_of(name, values, settings, backend, lambda: self._tolerating(included)), settings

    def _leave_adapter_out(self, settings: Settings) -> None:
        """Else a row of the base model would show an adapter's name."""
        settings["lora_path"] = ""
        if "use_lora" not in self.sweep.swept:
            self.notices["lora_path has no effect without use_lora: true, so the base model runs alone."] = None

    def _cases_of(self, name: str, values: dict[str, Any], included: Point | None) -> list[Case]:
        """Those of one task, tag or group. Its `per_task` settings win over the point's, and a member's over both."""
        per_task = self.sweep.per_task
        entries = [per_task[name]] if name in per_task else []
        try:
            values = values | _values_of(entries)
            spec, settings = self._resolve(name, values, included)
            outline = self._tasks.outlines[spec]
            # A target for a score is for what was named. If that has no score, it is for the scored groups within.
            judged_groups = [name] if name in outline.groups else list(outline.groups)
            if judged_groups and targets.is_performance(settings):
                judged_groups = []
            in_judged = {member for group in judged_groups for member in outline.groups[group]}
            cases, shared = {}, entries
            for leaf in outline.leaves:
                around = [group for group, members in outline.groups.items() if leaf.name in members]
                around.sort(key=lambda group: -len(outline.groups[group]))
                entries = [*shared, *(per_task[n] for n in (*around, leaf.name) if n != name and n in per_task)]
                leaf_spec, leaf_settings = spec, Settings(settings)
                if len(entries) > len(shared):
                    leaf_spec, leaf_settings = self._resolve(name, values | _values_of(entries), included)
                    leaf = self._tasks.leaf_of(TaskRef(leaf_spec, leaf.name))
                case = self._case(leaf_settings, leaf_spec, leaf, included, is_judged=leaf.name not in in_judged)
                cases[leaf.name] = case
                if entries:
                    self._of_its_task[case.case_id] = set(_values_of(entries))
                if case.task != name:
                    self._asked_as.setdefault(case.case_id, set()).add(name)
            for group, members in outline.groups.items():
                of_group = [cases[member] for member in members]
                self._group(TaskRef(spec, group), of_group, settings, is_judged=group in judged_groups)
        except (SettingError, TaskError) as error:
            raise self._placed(error, included, entries) from None
        return list(cases.values())

    def _group(self, ref: TaskRef, members: list[Case], point: Settings, *, is_judged: bool) -> None:
        group_id = text_key(ref.task, [member.case_id for member in members])
        settings = Settings(members[0].settings, dataset_name=ref.task)
        _take(settings, point, ("label", *targets.TARGET))
        if group_id in self.groups:
            _merge_targets(self.groups[group_id].case, settings, is_judged=is_judged)
        else:
            case = replace(members[0], case_id=group_id, ref=ref, settings=settings, same_as=None, is_judged=is_judged)
            self.groups[group_id] = GroupCase(case, members)

    def _placed(
        self, error: SettingError | TaskError, included: Point | None, entries: Sequence[Point] = ()
    ) -> ConfigError:
        names = error.names if isinstance(error, SettingError) else (error.name, "dataset_name")
        kind = Missing if isinstance(error, TaskMissing) else ConfigError
        of_task = (entry.places[name] for entry in reversed(entries) for name in names if name in entry.places)
        return kind(f"{next(of_task, None) or grid.place_of(self.sweep, names, included)}: {error}")

    def _backend(self, name: str) -> tuple[Backend, frozenset[str]]:
        if name not in self._backends:
            backend = backend_type(name)(self._versions.get(name))
            self._backends[name] = backend, backend.neutral_fields()
        return self._backends[name]

    @contextlib.contextmanager
    def _tolerating(self, included: Point | None) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            placed = self._placed(error, included) if isinstance(error, TaskError) else error
            if not (self._lenient and isinstance(placed, Missing)):
                raise placed from None
            self.notices[str(placed)] = None

    def _case(self, settings: Settings, spec: TaskSpec, leaf: Leaf, included: Point | None, *, is_judged: bool) -> Case:
        backend, neutral = self._backend(settings["backend"])
        settings["dataset_name"] = leaf.name
        self._fit_to_task(settings, leaf, backend, included)
        if settings["num_prompts"] is not None:
            limits = (settings["dataset_limit"], settings["num_prompts"])
            settings["dataset_limit"] = self._by_size(TaskRef(spec, leaf.name), limits)[0]
        rule = self.rules.resolve(settings)
        values = keys.changed(settings)
        case_id = keys.case_id(leaf.name, values, self.sweep.portable, leaf.variant)
        if case_id in self.cases:
            return self._merge(self.cases[case_id], settings, is_judged=is_judged)
        backend.check(settings)
        live = backend.live_fields(settings) if self._shortcuts else frozenset()
        start = keys.start_settings(values, live)
        if start not in self._engine_keys or _has_options(live):
            backend.options(settings)
        engine_key = self._engine_keys.setdefault(start, start) if self._shortcuts else case_id
        edition = {"accept_rule": rule.key} if rule.source else {}
        if rule.draws:
            edition["rule_seed"] = settings["seed"]
        if self._shortcuts and not settings["timing"]:
            behaviour = keys.behaviour(values | edition, neutral, backend.simplify(settings))
        else:
            behaviour = text_key("alone", case_id, *edition.values())
        subject = (TaskRef(spec, leaf.name), keys.model_of(settings, backend))
        ref, model, firsts = self._subjects.get(subject) or self._subjects.setdefault(subject, (*subject, {}))
        case = self.cases[case_id] = Case(case_id, ref, settings, backend, behaviour, engine_key, model)
        case.is_judged, case.rule_source, case.rule_key = is_judged, rule.source, rule.key
        if start not in self._inputs:
            self._inputs[start] = backend.files_key(settings), backend.program(settings)
        case.files_key, case.program = self._inputs[start]
        if settings.with_secrets():
            case.id_of = partial(keys.case_id, leaf.name, portable=self.sweep.portable, variant=leaf.variant)
        first = firsts.setdefault(behaviour, case)
        case.same_as = None if first is case else first.case_id
        for notice in filter(None, [*backend.notices(settings), backend.hazard(settings)]):
            self.notices[notice] = None
        return case

    def _fit_to_task(self, settings: Settings, leaf: Leaf, backend: Backend, included: Point | None) -> None:
        if leaf.infill and not backend.infills:
            raise SettingError(
                f"the task {leaf.name} needs a masked LM, which the {backend.name} backend does not run. "
                "Use backend: torch.",
                "dataset_name",
            )
        if leaf.unsafe and not settings["confirm_run_unsafe_code"]:
            with self._tolerating(included):
                raise TaskMissing(
                    f"the task {leaf.name} runs code that the model wrote. To allow that, set "
                    "eval.confirm_run_unsafe_code: true or pass --confirm-run-unsafe-code, ideally in a sandbox."
                )
        for name, wanted in leaf.sampling.items():
            if name not in settings or settings["prefer_task_settings"]:
                settings[name] = wanted
            elif settings[name] != wanted:
                is_swept = any(name in axis.names for axis in self.sweep.axes)
                ours = f"the grid's {name}" if is_swept else f"{name}={settings[name]}"
                hint = "Set eval.prefer_task_settings: true to use the task's."
                self.notices[f"{leaf.name}: {ours} runs in place of the task's own {wanted}. {hint}"] = None
        ignored = [name for name in leaf.unsupported if settings["temperature"] or name not in _ONLY_WHEN_SAMPLING]
        if ignored:
            hint = " A sweep sets top_p under `eval`." if "top_p" in ignored else ""
            self.notices[f"{leaf.name}: engines ignore the task's {', '.join(ignored)}.{hint}"] = None
        if leaf.zero_shot and settings["num_fewshot"]:
            self.notices[f"num_fewshot has no effect on {leaf.name}, which is defined as zero-shot."] = None

    def _merge(self, case: Case, twin: Settings, *, is_judged: bool) -> Case:
        """Two points with one id: they differ at most in what is no part of a case."""
        _merge_targets(case, twin, is_judged=is_judged)
        for name in self.sweep.swept:
            if name in fields.INCIDENTAL and name not in targets.TARGET and twin[name] != case.settings[name]:
                self.notices[f"{name} has no effect on a case's id, so cases that differ only in it are one."] = None
            elif name in fields.SAMPLING and twin["prefer_task_settings"]:
                self.notices[f"{name} has no effect where prefer_task_settings lets the task set it."] = None
        limits = (case.settings["dataset_limit"], twin["dataset_limit"])
        if limits[0] != limits[1]:
            case.settings["dataset_limit"] = self._by_size(case.ref, limits)[1]
        return case

    def _by_size(self, ref: TaskRef, limits: tuple[Any, Any]) -> list[Any]:
        """Two values of `dataset_limit`, the smaller first. Only the data can tell a share from a count."""
        is_mixed = None not in limits and min(limits) < 1 <= max(limits)

        def size(limit: float | None) -> float:
            if limit is not None and (limit >= 1 or not is_mixed):
                return limit
            with self._tolerating(None):
                if limit is not None and (loaded := self._tasks.load(ref, limit)):
                    return len(loaded.documents)
            return math.inf

        return sorted(limits, key=size)

    def check_per_task(self) -> None:
        outlines = self._tasks.outlines
        known = {name for spec, outline in outlines.items() for name in (spec.name, *outline.groups)}
        known |= {leaf.name for outline in outlines.values() for leaf in outline.leaves}
        for task, entry in self.sweep.per_task.items():
            if task not in known:
                raise ConfigError(f"{entry.place}: per_task names {task!r}, which is not run. {suggest(task, known)}")

    def mark_reference(self) -> None:
        reference = self.sweep.reference
        if reference is None:
            return
        matches = partial(self._matches, reference.values)
        self.notices.update(dict.fromkeys(references.mark(self.sweep, reference, self.cases.values(), matches)))
        for group in self.groups.values():
            group.case.is_reference = all(member.is_reference for member in group.members)

    def _matches(self, values: dict[str, Any], case: Case) -> bool:
        for name, value in values.items():
            is_its_group = name == "dataset_name" and str(value) in self._asked_as.get(case.case_id, ())
            is_unused = name == "lora_path" and not case.settings["use_lora"]
            is_fixed = name in self._of_its_task.get(case.case_id, ())
            if case.settings.get(name) != value and not (is_its_group or is_unused or is_fixed):
                return False
        return True

    def _explain_equivalents(self) -> None:
        swept = self.sweep.swept
        for case in self.cases.values():
            if case.same_as is not None:
                ours, theirs = case.params(swept), self.cases[case.same_as].params(swept)
                for name in swept:
                    if ours[name] != theirs[name] and name not in fields.INCIDENTAL:
                        reason = case.backend.explain(name, case.settings) or f"{name} has no effect on the answers"
                        self.notices[f"{reason}, so some cases share one run."] = None

    def check_checkpoints(self, cases: Iterable[Case]) -> None:
        """Hold cases against their checkpoints' small files. A run fetches those before the weights."""
        files = cache(self._tasks.checkpoint_files)
        for case in cases:
            if case.backend.decodes_checkpoints and (found := files(case.model)):
                try:
                    self.notices.update(dict.fromkeys(contradictions.check(case.settings, found)))
                except SettingError as error:
                    raise self._placed(error, None) from None

    def documents(self, case: Case) -> Loaded | None:
        """A case's documents. A lenient planner downloads nothing, and gives None where it would have to."""
        with self._tolerating(None):
            return self._tasks.documents(case)
        return None


def _values_of(entries: Iterable[Point]) -> dict[str, Any]:
    return {name: value for entry in entries for name, value in entry.values.items()}


def _merge_targets(case: Case, twin: Settings, *, is_judged: bool) -> None:
    if is_judged and not case.is_judged:
        case.is_judged = True
        _take(case.settings, twin, targets.TARGET)
    elif is_judged and any(twin[name] != case.settings[name] for name in targets.TARGET):
        raise SettingError(_TWO_TARGETS, *targets.TARGET)


def _take(settings: Settings, other: Settings, names: Iterable[str]) -> None:
    for name in names:
        settings.pop(name, None)
        if name in other:
            settings[name] = other[name]


@cache
def _has_options(live: frozenset[str]) -> bool:
    return any(name.startswith("backend_args.") for name in live)


def one_per_model(cases: Iterable[Case]) -> list[Case]:
    return list({case.model: case for case in cases}.values())
