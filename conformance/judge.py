"""Runs a function in plain NumPy and through an engine, and reports the first difference."""

import enum
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import refcomp as rc
from conformance.dtypes import Array
from conformance.tolerance import EXACT, Tolerance, first_difference
from refcomp.errors import UnsupportedError

Function: TypeAlias = Callable[..., Any]
Engine: TypeAlias = Callable[[Function], Function]


def emitter_engine(name: str, dynamic: bool | None = None) -> Engine:
    return lambda function: rc.compile(function, backend=name, dynamic=dynamic)


class Outcome(enum.Enum):
    PASSED = "passed"
    WRONG = "wrong"
    REFUSED = "refused"
    CRASHED = "crashed"
    EXCUSED = "refused as documented"
    SKIPPED = "skipped"  # no call had one right answer
    UNSUPPORTED = "declared unsupported"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    @property
    def is_allowed(self) -> bool:
        return self.outcome not in (Outcome.WRONG, Outcome.REFUSED, Outcome.CRASHED)

    def __str__(self) -> str:
        return f"{self.outcome.value}: {self.detail}" if self.detail else self.outcome.value


PASSED = Verdict(Outcome.PASSED)


@dataclass(frozen=True)
class Call:
    """One call, and how to compare what it leaves behind."""

    # Gives fresh and equal arguments each time.
    arguments: Callable[[], Sequence[Any]]
    # One for all the leaves of the result, or one for each.
    tolerance: Tolerance | Sequence[Tolerance] = EXACT
    buffer_tolerance: Tolerance = EXACT
    # The result in a higher precision, from which tolerances are measured.
    precise: Any = None


@dataclass(frozen=True)
class Observation:
    arguments: Sequence[Any]
    result: Any = None
    error: Exception | None = None


@contextmanager
def quiet() -> Iterator[None]:
    """Edge values warn by design, and warnings are not compared."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def observe(function: Function, arguments: Sequence[Any]) -> Observation:
    with quiet():
        try:
            return Observation(arguments, function(*arguments))
        except Exception as error:
            return Observation(arguments, error=error)


def judge(
    function: Function, calls: Sequence[Call], engine: Engine, reference: Function | None = None
) -> Verdict:
    """Whether these calls can tell `engine(function)` from `reference`, or else from `function`."""
    compiling = observe(engine, [function])
    if compiling.error:
        return unexpected(compiling.error)
    # Comparing only after the last call also catches a call that overwrites an earlier result.
    observations = [observe(compiling.result, call.arguments()) for call in calls]
    for number, (call, actual) in enumerate(zip(calls, observations), start=1):
        verdict = _compare(observe(reference or function, call.arguments()), actual, call)
        if not verdict.passed:
            return Verdict(verdict.outcome, f"call {number}: {verdict.detail}")
    return PASSED


def walk(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every container and leaf, each with the expression that reaches it."""
    yield path, tree
    if isinstance(tree, tuple | list | dict):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from walk(child, f"{path}[{key!r}]")


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    return {at: node for at, node in walk(tree, path) if not isinstance(node, tuple | list | dict)}


def buffer_of(array: Array) -> Array:
    """The array that owns the memory which `array` views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def public_type(error: Exception | None) -> type:
    """NumPy raises private subclasses of TypeError, which no caller can name."""
    return next(kind for kind in type(error).__mro__ if not kind.__module__.startswith("numpy._"))


def unexpected(error: Exception) -> Verdict:
    if isinstance(error, UnsupportedError):
        return Verdict(Outcome.UNSUPPORTED, error.cause)
    if isinstance(error, rc.RefcompError):
        return Verdict(Outcome.REFUSED, str(error))
    return Verdict(Outcome.CRASHED, "".join(traceback.format_exception(error, limit=-3)).strip())


def _compare(expected: Observation, actual: Observation, call: Call) -> Verdict:
    if public_type(expected.error) is not public_type(actual.error):
        if actual.error is None:
            return Verdict(Outcome.WRONG, f"no exception, where NumPy raises {expected.error!r}")
        verdict = unexpected(actual.error)
        note = f"\nNumPy raises {expected.error!r}" if expected.error else ""
        return Verdict(verdict.outcome, verdict.detail + note)
    # Each check is lazy, and relies on the ones before it having found nothing.
    differences = itertools.chain(
        _form_differences(expected.result, actual.result, "result"),
        _form_differences(expected.arguments, actual.arguments, "arguments"),
        _value_differences(expected.result, actual.result, call),
        _buffer_differences(expected.arguments, actual.arguments, call.buffer_tolerance),
        _state_differences(expected.arguments, actual.arguments),
        _sharing_differences(expected, actual),
    )
    difference = next(differences, None)
    return PASSED if difference is None else Verdict(Outcome.WRONG, difference)


def _form(node: Any) -> str:
    """All that is compared of a node but its contents."""
    if isinstance(node, np.ndarray):
        return f"{type(node).__name__} of {node.dtype}{list(node.shape)}"
    if isinstance(node, np.generic):
        return f"NumPy scalar of {node.dtype}"
    if isinstance(node, dict):
        return f"{type(node).__name__} with keys {list(node)}"
    if isinstance(node, tuple | list):
        return f"{type(node).__name__} of {len(node)}"
    return f"Python {type(node).__name__}"


def _form_differences(expected: Any, actual: Any, root: str) -> Iterator[str]:
    for (path, wanted), (_, found) in zip(walk(expected, root), walk(actual, root)):
        if _form(wanted) != _form(found):
            yield f"{path} is {_form(found)}, not {_form(wanted)}"


def _value_differences(expected: Any, actual: Any, call: Call) -> Iterator[str]:
    found, precise = leaves(actual), leaves(call.precise)
    for position, (path, wanted) in enumerate(leaves(expected).items()):
        if wanted is None:
            continue
        shared = call.tolerance
        tolerance = shared if isinstance(shared, Tolerance) else shared[position]
        truth = None if precise.get(path) is None else np.asarray(precise[path])
        difference = first_difference(np.asarray(wanted), np.asarray(found[path]), tolerance, truth)
        if difference:
            yield f"result{path}: {difference}"


def _arrays(tree: Any, root: str) -> dict[str, Array]:
    return {path: leaf for path, leaf in leaves(tree, root).items() if isinstance(leaf, np.ndarray)}


def _buffer_differences(expected: Any, actual: Any, tolerance: Tolerance) -> Iterator[str]:
    found = _arrays(actual, "arguments")
    for path, wanted in _arrays(expected, "arguments").items():
        if difference := first_difference(buffer_of(wanted), buffer_of(found[path]), tolerance):
            yield f"the buffer under {path}: {difference}"


def _state_differences(expected: Any, actual: Any) -> Iterator[str]:
    """The numbers in the lists and dicts among the arguments."""
    found = leaves(actual, "arguments")
    for path, wanted in leaves(expected, "arguments").items():
        if isinstance(wanted, int | float | np.generic) and wanted is not found[path]:
            if difference := first_difference(np.asarray(wanted), np.asarray(found[path]), EXACT):
                yield f"{path}: {difference}"


def _sharing(observation: Observation) -> set[tuple[str, str]]:
    results = _arrays(observation.result, "result")
    arrays = results | _arrays(observation.arguments, "arguments")
    return {
        (first, second)
        for first, second in itertools.combinations(arrays, 2)
        if first in results and np.shares_memory(arrays[first], arrays[second])
    }


def _sharing_differences(expected: Observation, actual: Observation) -> Iterator[str]:
    wanted, found = _sharing(expected), _sharing(actual)
    for first, second in sorted(wanted - found):
        yield f"{first} does not share memory with {second}, as it does in NumPy"
    for first, second in sorted(found - wanted):
        yield f"{first} shares memory with {second}, as it does not in NumPy"
