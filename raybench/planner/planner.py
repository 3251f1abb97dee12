"""Resolving points into checked cases."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from raybench.config import fields, targets
from raybench.config.points import Point
from raybench.config.settings import Settings
from raybench.config.sweep import Sweep
from raybench.engines.protocol import Backend, SettingError
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing
from raybench.keys import text_key
from raybench.planner import case as keys
from raybench.planner import grid, performance
from raybench.planner.case import Case
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Leaf, Loaded, Outline, TaskError, TaskMissing, TaskRef, TaskSpec

_SHAPES_TASKS = fields.SHAPES_TASK | {"dataset_name", "backend", "model_path", "tokenizer_path"}


@dataclass(slots=True)
class GroupCase:
    """An lm-eval group's score over the cases of one point. It generates nothing."""

    case_id: str
    ref: TaskRef
    members: list[Case]


class Planner:
    """With `lenient`, what this machine lacks is a notice instead of an error."""

    def __init__(
        self,
        sweep: Sweep,
        pool: TaskPool,
        *,
        shortcuts: bool = True,
        lenient: bool = False,
        versions: dict[str, str] | None = None,
    ) -> None:
        self.sweep = sweep
        self.cases: dict[str, Case] = {}
        self.groups: dict[str, GroupCase] = {}
        self.notices: dict[str, None] = dict.fromkeys(sweep.notices)
        self._pool = pool
        self._shortcuts = shortcuts
        self._lenient = lenient
        self._versions = versions or {}
        self._backends: dict[str, tuple[Backend, frozenset[str]]] = {}
        self._outlines: dict[TaskSpec, Outline] = {}
        self._specs: dict[str, list[TaskSpec]] = {}
        self._loaded: dict[tuple[TaskRef, Any], Loaded | None] = {}
        self._subjects: dict[tuple[Any, ...], tuple[TaskRef, tuple[Any, ...], dict[str, Case]]] = {}
        """For each task and model: one copy of both for all its cases, and the first case of each behaviour."""
        self._engine_keys: dict[str, str] = {}
        self._engine_at: dict[str, str] = {}

    def add_grid(self) -> list[Case]:
        """The sweep's own cases: its grid and what it includes."""
        for values, included in grid.expand(self.sweep, self.notices):
            self.add(values, included)
        self.mark_reference()
        self._explain_equivalents()
        return list(self.cases.values())

    def add(self, values: dict[str, Any], included: Point | None = None) -> list[Case]:
        """The cases of one point, one for each task. A point that was added before gives the same objects."""
        settings = Settings(self.sweep.common.values)
        settings.update(values)
        try:
            if not targets.FIELDS.isdisjoint(settings):
                performance.resolve(settings)
            backend, neutral = self._backend(settings["backend"])
            cases: list[Case] = []
            for spec in self._specs_of(values, settings, backend, included):
                outline = self._outlines[spec]
                own = {
                    leaf.name: self._case(Settings(settings), spec, leaf, backend, neutral, included)
                    for leaf in outline.leaves
                }
                for name, members in outline.groups.items():
                    group_id = text_key(name, [own[member].case_id for member in members])
                    self.groups[group_id] = GroupCase(group_id, TaskRef(spec, name), [own[m] for m in members])
                cases += own.values()
        except (SettingError, TaskError) as error:
            raise self._placed(error, included) from None
        return cases

    def _placed(self, error: SettingError | TaskError, included: Point | None) -> ConfigError:
        names = error.names if isinstance(error, SettingError) else (error.name, "dataset_name")
        kind = Missing if isinstance(error, TaskMissing) else ConfigError
        return kind(f"{grid.place_of(self.sweep, names, included)}: {error}")

    def _backend(self, name: str) -> tuple[Backend, frozenset[str]]:
        if name not in self._backends:
            backend = backend_type(name)(self._versions.get(name))
            self._backends[name] = backend, backend.neutral_fields()
        return self._backends[name]

    def _specs_of(
        self, values: dict[str, Any], settings: Settings, backend: Backend, included: Point | None
    ) -> list[TaskSpec]:
        key = repr([(name, values[name]) for name in _shaping_tasks(tuple(values))])
        if key not in self._specs:
            written = settings["dataset_name"]
            parts = (part for item in ([written] if isinstance(written, str) else written) for part in item.split(","))
            names = [name for name in dict.fromkeys(part.strip() for part in parts) if name]
            if not names:
                raise TaskError("dataset_name is empty. Name at least one task.")
            templated = settings["apply_chat_template"] and backend.loads_weights and not backend.takes_messages
            tokenizer = (settings["tokenizer_path"] or settings["model_path"]) if templated else None
            specs = [TaskSpec.of(name, settings, tokenizer) for name in names]
            for spec in specs:
                if spec not in self._outlines:
                    self._outlines[spec] = Outline([Leaf(spec.name)])
                    with self._tolerating(included):
                        self._outlines[spec] = self._pool.call("outline", spec)
                    self.notices.update(dict.fromkeys(self._outlines[spec].notices))
            self._specs[key] = specs
        return self._specs[key]

    @contextlib.contextmanager
    def _tolerating(self, included: Point | None) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            placed = self._placed(error, included) if isinstance(error, TaskError) else error
            if not (self._lenient and isinstance(placed, Missing)):
                raise placed from None
            self.notices[str(placed)] = None

    def _case(
        self,
        settings: Settings,
        spec: TaskSpec,
        leaf: Leaf,
        backend: Backend,
        neutral: frozenset[str],
        included: Point | None,
    ) -> Case:
        settings["dataset_name"] = leaf.name
        self._fit_to_task(settings, leaf, backend, included)
        values = keys.changed(settings)
        case_id = keys.case_id(leaf.name, values, self.sweep.portable)
        if case_id in self.cases:
            return self._merge(self.cases[case_id], settings)
        backend.check(settings)
        live = backend.live_fields(settings) if self._shortcuts else frozenset()
        start = keys.start_settings(values, live)
        if start not in self._engine_keys or _has_options(live):
            backend.options(settings)
            _check_serving(values, backend)
        engine_key = self._engine_keys.setdefault(start, start) if self._shortcuts else case_id
        if (url := settings.get("base_url")) and self._engine_at.setdefault(url, engine_key) != engine_key:
            self.sweep.resources = replace(self.sweep.resources, engines=1)
            self.notices[f"cases take turns at {url}, so this sweep runs one engine at a time."] = None
        if self._shortcuts and not settings["timing"]:
            behaviour = keys.behaviour(values, neutral, backend.simplify(settings))
        else:
            behaviour = text_key("alone", case_id)
        subject = (TaskRef(spec, leaf.name), keys.model_of(settings))
        ref, model, firsts = self._subjects.get(subject) or self._subjects.setdefault(subject, (*subject, {}))
        case = self.cases[case_id] = Case(case_id, ref, settings, backend, behaviour, engine_key, model)
        first = firsts.setdefault(behaviour, case)
        case.same_as = None if first is case else first.case_id
        for notice in backend.notices(settings):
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
        for name, own in leaf.sampling.items():
            if name not in settings or settings["prefer_task_settings"]:
                settings[name] = own
            elif settings[name] != own:
                is_swept = any(name in axis.names for axis in self.sweep.axes)
                ours = f"the grid's {name}" if is_swept else f"{name}={settings[name]}"
                hint = "Set eval.prefer_task_settings: true to use the task's."
                self.notices[f"{leaf.name}: {ours} runs in place of the task's own {own}. {hint}"] = None
        if leaf.unsupported and settings["temperature"] > 0:
            self.notices[f"{leaf.name}: engines ignore the task's {', '.join(leaf.unsupported)}."] = None
        if leaf.zero_shot and settings["num_fewshot"]:
            self.notices[f"num_fewshot has no effect on {leaf.name}, which is defined as zero-shot."] = None

    def _merge(self, case: Case, twin: Settings) -> Case:
        """Two points with one id: they differ at most in what is no part of a case."""
        if any(twin[name] != case.settings[name] for name in targets.TARGET):
            raise SettingError(
                "one case is given two targets. Keep one, or give each its own job_name.", *targets.TARGET
            )
        for name in self.sweep.swept:
            if name in fields.INCIDENTAL and twin[name] != case.settings[name]:
                self.notices[f"{name} has no effect on a case's id, so cases that differ only in it are one."] = None
            elif name in fields.SAMPLING and twin["prefer_task_settings"]:
                self.notices[f"{name} has no effect where prefer_task_settings lets the task set it."] = None
        limits = (case.settings["dataset_limit"], twin["dataset_limit"])
        if limits[0] != limits[1]:
            case.settings["dataset_limit"] = None if None in limits else max(limits)
        return case

    def mark_reference(self) -> None:
        reference = self.sweep.reference
        if reference is None:
            return
        matching = [case for case in self.cases.values() if case.params(tuple(reference.values)) == reference.values]
        if not matching:
            raise ConfigError(f"{reference.place}: the reference matches no case. Add it under `include` as well.")
        # Where several match, prefer the one that leaves the other swept fields as `engine` and `eval` have them.
        rest = tuple(name for name in self.sweep.swept if name not in {*reference.values, "dataset_name", "label"})
        common = {name: self.sweep.common.values.get(name, fields.DEFAULTS.get(name)) for name in rest}
        chosen = [case for case in matching if case.params(rest) == common] or matching
        if len(chosen) > len({case.task for case in chosen}):
            self.notices[f"{reference.place}: several cases match the reference, so the best of them is used."] = None
        for case in chosen:
            case.is_reference = True

    def _explain_equivalents(self) -> None:
        swept = self.sweep.swept
        for case in self.cases.values():
            if case.same_as is not None:
                ours, theirs = case.params(swept), self.cases[case.same_as].params(swept)
                for name in swept:
                    if ours[name] != theirs[name] and name not in fields.INCIDENTAL:
                        reason = case.backend.explain(name, case.settings) or f"{name} has no effect on the answers"
                        self.notices[f"{reason}, so some cases share one run."] = None

    def documents(self, case: Case) -> Loaded | None:
        """A case's documents. A lenient planner downloads nothing, and gives None where it would have to."""
        key = (case.ref, case.settings["dataset_limit"])
        if key not in self._loaded:
            self._loaded[key] = None
            is_local = any(leaf.local for leaf in self._outlines[case.ref.spec].leaves if leaf.name == case.task)
            if is_local or not self._lenient:
                with self._tolerating(None):
                    self._loaded[key] = self._pool.call("load", *key)
        return self._loaded[key]


def _check_serving(values: dict[str, Any], backend: Backend) -> None:
    for name in values if backend.name != "simulated" else ():
        if name.partition(".")[0] in fields.SERVING - backend.honours:
            raise SettingError(
                f"the {backend.name} backend cannot honour {name}. Remove it, or set backend: server.", name
            )


@cache
def _has_options(live: frozenset[str]) -> bool:
    return any(name.startswith("backend_args.") for name in live)


@cache
def _shaping_tasks(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name.partition(".")[0] in _SHAPES_TASKS)


def one_per_model(cases: Iterable[Case]) -> list[Case]:
    return list({case.model: case for case in cases}.values())
