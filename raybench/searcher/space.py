"""Search spaces, written as Ray Tune's users write them."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from raybench.config import fields
from raybench.config.axes import Axis, check_decimal_commas
from raybench.config.points import Reader, flatten
from raybench.config.yaml_reader import Listing, Section, located, plain
from raybench.errors import ConfigError, suggest

_ARGUMENTS = {
    "uniform": ("lower", "upper"),
    "loguniform": ("lower", "upper"),
    "quniform": ("lower", "upper", "q"),
    "randint": ("lower", "upper"),
}
KINDS = (*_ARGUMENTS, "choice", "grid_search")
_CALL = re.compile(r"\s*(?:tune\.)?(\w+)\s*\((.*)\)\s*", re.DOTALL)
_DIGITS = 4


@dataclass(frozen=True)
class Domain:
    name: str
    kind: str
    arguments: tuple[Any, ...]
    """The bounds, or the choices."""

    @classmethod
    def of_axis(cls, axis: Axis) -> "Domain":
        return cls(", ".join(axis.names), "choice", tuple(row if len(row) > 1 else row[0] for row in axis.rows))

    @property
    def steps(self) -> range | None:
        """The whole numbers that stand for the values, unless there is no end to them."""
        if self.kind == "quniform":
            lower, upper, q = (Decimal(str(number)) for number in self.arguments)
            return range(math.ceil(lower / q), math.floor(upper / q) + 1)
        if self.kind == "randint":
            return range(*self.arguments)
        return range(len(self.arguments)) if self.kind == "choice" else None

    def value(self, drawn: Any) -> Any:
        """The setting for one of the `steps`, or for a number between the bounds."""
        if self.kind == "choice":
            return self.arguments[drawn]
        if self.kind == "quniform":
            return float(drawn * Decimal(str(self.arguments[2])))
        if self.kind == "randint":
            return drawn
        # A setting that someone will copy into a config needs no seventeen digits.
        lower, upper = self.arguments
        size = drawn if self.kind == "loguniform" else upper - lower
        return min(upper, max(lower, round(drawn, _DIGITS - 1 - math.floor(math.log10(size)))))

    def for_optuna(self) -> Any:
        from optuna import distributions

        steps = self.steps
        if steps is None:
            lower, upper = self.arguments
            return distributions.FloatDistribution(lower, upper, log=self.kind == "loguniform")
        if self.kind == "choice":
            return distributions.CategoricalDistribution(steps)
        return distributions.IntDistribution(steps[0], steps[-1])

    def for_tune(self) -> Any:
        from ray import tune

        return tune.choice(self.arguments) if self.kind == "choice" else getattr(tune, self.kind)(*self.arguments)


def read_space(space: Section, reader: Reader) -> list[tuple[Domain, str]]:
    """Each field's domain and place. Every value that a domain can give is valid for its field."""
    domains = []
    for name, written, place in flatten(space):
        kind, arguments = _call(name, written, place)
        if kind in _ARGUMENTS:
            domain = _range(name, kind, arguments, place)
            for value in _probes(domain):
                try:
                    reader.value(name, value, place)
                except ConfigError as error:
                    whole = " For whole numbers, use randint, quniform or choice." if "integer" in str(error) else ""
                    raise ConfigError(f"{error} {kind} can give that value.{whole or ' Narrow it.'}") from None
        else:
            domain = Domain(name, kind, _choices(name, kind, arguments, place, reader))
        domains.append((domain, place))
    return domains


def _call(name: str, written: Any, place: str) -> tuple[str, Any]:
    if type(written).__module__.startswith("ray.tune"):
        return _from_tune(name, written, place)
    if isinstance(written, str) and (match := _CALL.fullmatch(written)):
        kind = match[1]
        try:
            arguments = ast.literal_eval(f"[{match[2]}]")
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ConfigError(f"{place}: {written!r} must have plain values as arguments, with no names.") from None
        is_listed = kind not in _ARGUMENTS and len(arguments) == 1
        written = located({kind: arguments[0] if is_listed else arguments}, place)
    if not isinstance(written, Section) or len(written) != 1:
        fix = f"{{choice: {plain(written)}}}" if isinstance(written, list) else "{uniform: [0.5, 0.9]}"
        raise ConfigError(f"{place}: {name} needs one of {', '.join(KINDS)}. Write it like `{name}: {fix}`.")
    ((kind, arguments),) = written.items()
    if kind not in KINDS:
        raise ConfigError(f"{place}: unknown kind of range {kind!r} for {name}. {suggest(kind, KINDS)}")
    return kind, arguments


def _from_tune(name: str, domain: Any, place: str) -> tuple[str, Any]:
    from ray.tune.search import sample

    if isinstance(domain, sample.Categorical):
        return "choice", located(domain.categories, place)
    if isinstance(domain, sample.Float | sample.Integer):
        sampler, bounds = domain.get_sampler(), [domain.lower, domain.upper]
        is_float = isinstance(domain, sample.Float)
        if isinstance(sampler, sample.Uniform):
            return "uniform" if is_float else "randint", bounds
        if isinstance(sampler, sample.LogUniform) and is_float:
            return "loguniform", bounds
        if isinstance(sampler, sample.Quantized) and isinstance(sampler.sampler, sample.Uniform):
            return "quniform", [*bounds, sampler.q]
    raise ConfigError(f"{place}: this kind of Tune domain cannot be searched for {name}. Use {', '.join(KINDS)}.")


def _range(name: str, kind: str, arguments: Any, place: str) -> Domain:
    names = _ARGUMENTS[kind]
    if isinstance(arguments, dict) and set(arguments) == set(names):
        arguments = [arguments[key] for key in names]
    if isinstance(arguments, Listing) and len(arguments) > len(names):
        check_decimal_commas(name, arguments)
    if not isinstance(arguments, list) or len(arguments) != len(names):
        raise ConfigError(f"{place}: {kind} takes [{', '.join(names)}], but {name} has {plain(arguments)!r}.")
    number = int if kind == "randint" else float
    given = zip(names, arguments, strict=True)
    values = [fields.checked(number, value, f"{key} of {name}", place) for key, value in given]
    lower, upper = values[:2]
    if kind == "loguniform" and lower <= 0:
        raise ConfigError(f"{place}: loguniform needs bounds above 0, but {name} starts at {lower:g}.")
    if kind == "quniform" and values[2] <= 0:
        raise ConfigError(f"{place}: q of {name} is {values[2]:g}, but must be above 0.")
    domain = Domain(name, kind, tuple(values))
    if (lower >= upper) if domain.steps is None else not domain.steps:
        fix = {"randint": "As in Tune, upper is left out.", "quniform": "Its values are the multiples of q in it."}
        hint = fix.get(kind, "Give the lower bound first, and use choice for one value.")
        raise ConfigError(f"{place}: the range of {name} is empty: {kind} from {lower:g} to {upper:g}. {hint}")
    if domain.steps is not None and max(abs(domain.steps[0]), abs(domain.steps[-1])) > 2**53:
        raise ConfigError(f"{place}: the range of {name} has too many steps. Narrow it, or use uniform.")
    return domain


def _probes(domain: Domain) -> Sequence[Any]:
    """The ends, and a value in between that is not round."""
    if domain.steps is None:
        lower, upper = domain.arguments
        return [lower, upper, domain.value(lower + (upper - lower) / math.pi)]
    return [domain.value(step) for step in (*domain.steps[:2], domain.steps[-1])]


def _choices(name: str, kind: str, written: Any, place: str, reader: Reader) -> tuple[Any, ...]:
    if not isinstance(written, Listing):
        raise ConfigError(f"{place}: {kind} takes a list, but {name} has {plain(written)!r}.")
    if not written:
        raise ConfigError(f"{place}: the range of {name} is empty. Give {kind} at least one value.")
    check_decimal_commas(name, written)
    values = (reader.value(name, value, at) for value, at in zip(written, written.places, strict=True))
    return tuple({repr(value): value for value in values}.values())
