"""The sequence of calls that one compiled program gets: sizes, strides and ints that change."""

import sys
from collections.abc import Sequence
from random import Random
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from conformance.fuzz.program import PRELUDE
from conformance.judge import leaves, observe
from conformance.source import load

# Both sides of each vector width, and of the longest loop that is unrolled.
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65)
LONG_SIZES = (131, 1031, 4099, 16_387)
INTS = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, -1, -2, -3, 34)
PARAMETERS = "x, y, z, w, j, k"
ARGUMENTS = """\
class Box:
    pass


outside = Box()


def arguments(call):
    n, m, j, k, layouts, seed = call
    shapes = [(n,), (n,), (m,), (n, m)]
    arrays = [sample([seed, i], shapes[i], T, "small", layouts[i]) for i in range(4)]
    if layouts[1] == "=":
        arrays[1] = arrays[0]
    elif layouts[1] == "+":
        a = sample([seed, 0], n + 1, T)
        arrays[:2] = a[:-1], a[1:]
    outside.k, outside.arrays = k, {"y": arrays[1], "z": arrays[2]}
    return [*arrays, j, k]
"""
# What a program may raise by design. Anything else is a slip of the generator or the reducer.
_ERRORS = (IndexError, KeyError, AssertionError, ZeroDivisionError, ValueError)
# Leaves room for the few operations of one expression within an int32.
_LARGEST_VALUE = 2**20


class Setting(NamedTuple):
    n: int
    m: int
    j: int
    k: int
    # For each array: contiguous, transposed, reversed, stepped or padded. The second may also be
    # the first again, "=", or overlap it, "+".
    layouts: str
    seed: int


def draw_calls(random: Random, count: int, max_elements: int) -> list[tuple[Any, ...]]:
    """Each differs from the last in a few ways, so that some pass the same guards."""
    size = random.choice(SIZES[3:])
    call = Setting(size, random.choice([size, *SIZES[3:12]]), 2, random.choice(INTS), "cccc", 0)
    calls: list[tuple[Any, ...]] = []
    while len(calls) < count:
        if call.n * call.m <= max_elements:
            calls.append(tuple(call._replace(seed=len(calls))))
        size = random.choice(SIZES)
        changes: list[dict[str, Any]] = [
            *[{"n": size}] * 3,
            *[{"m": random.choice(SIZES)}] * 2,
            {"n": size, "m": size},
            {"n": random.choice([size, size, *LONG_SIZES]), "m": random.choice(SIZES[3:12])},
            *[{"j": random.choice(INTS)}, {"k": random.choice(INTS)}] * 2,
            {"layouts": "".join(random.choices("cccctrsp", k=4))},
            {"layouts": random.choice(["cccc", "cccc", "ccct", "c=cc", "c+cc"])},
        ]
        # An empty array ends many calls at once, so it is not kept.
        call = call._replace(n=call.n or 3, m=call.m or 4)
        for change in random.sample(changes, random.randint(1, 3)):
            call = call._replace(**change)
    return calls


class _TooLarge(BaseException):
    """The call runs too long, or its sums might be rounded."""


def comparable(source: str, calls: Sequence[Any], max_lines: int) -> dict[Any, bool]:
    """The calls that have one right answer, each with whether it returns."""
    namespace, kept = load(f"{PRELUDE}\n\n{source}"), {}
    for call in calls:
        arguments, previous = namespace["arguments"](call), sys.gettrace()
        sys.settrace(_Watcher(namespace, max_lines, arguments))
        try:
            error = observe(namespace["program"], arguments).error
        except _TooLarge:
            continue
        finally:
            sys.settrace(previous)
        # With no rows, the plain scan calls its function on zeros, which is not meant to fail.
        is_artefact = "rc.scan" in source and 0 in call[:2]
        if error is None or (isinstance(error, _ERRORS) and not is_artefact):
            kept[call] = error is None
    return kept


class _Watcher:
    """A trace function that looks at the program's variables before each line."""

    def __init__(self, namespace: dict[str, Any], max_lines: int, arguments: list[Any]) -> None:
        self.namespace, self.lines_left = namespace, max_lines
        dtype, cells = np.dtype(namespace["T"]), max(np.size(each) for each in arguments)
        # A sum has at most `cells` terms, and each is a value times at most two.
        exact = 2 ** np.finfo(dtype).nmant // max(2 * cells, 1) if dtype.kind == "f" else np.inf
        self.largest = min(exact, _LARGEST_VALUE)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Watcher | None":
        if frame.f_globals is not self.namespace:
            return None
        self.lines_left -= 1
        if self.lines_left < 0:
            raise _TooLarge
        values = dict(frame.f_locals)
        values["box"] = vars(values["box"]) if "box" in values else None
        for value in leaves(values).values():
            if isinstance(value, np.ndarray):
                value = abs(value).max() if value.size else 0
            if isinstance(value, int | np.number) and not abs(float(value)) <= self.largest:
                raise _TooLarge
        return self
