"""Gathers the guards on host arrays into a few calls, for an emitter that can test them in C."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refcomp.capture.sources import Source, listed
from refcomp.emitter import ArrayTest, Expected


def gathered(conditions: Sequence[Source], array_test: ArrayTest) -> Iterator[Source]:
    """Conditions that say the same. An array is still tested before anything is read from it."""
    facts: dict[Source, dict[str, Any]] = defaultdict(dict)
    for subject, name, value in filter(None, map(_fact, conditions)):
        facts[subject][name] = value
    whole = {x for x, known in facts.items() if {"type", "dtype", "aligned"} <= {*known}}
    waiting: dict[Source, Expected] = {}
    seen: set[Source] = set()

    def together() -> Iterator[Source]:
        if waiting:
            yield listed("{}(*)", [array_test(list(waiting.values())), *waiting], "arrays")
            waiting.clear()

    for condition in conditions:
        array, name, _ = _fact(condition) or (None, "", None)
        if array and array in whole and (name not in _LAYOUT or _LAYOUT <= {*facts[array]}):
            if name == "type":
                known = facts[array]
                layout = known.get("shape"), known.get("strides")
                waiting[array] = Expected(known["dtype"], "writeable" in known, *layout)
        else:
            if condition.code != "{} is {}" and not waiting.keys().isdisjoint(
                _inside(condition, seen)
            ):
                yield from together()
            yield condition
    yield from together()


_LAYOUT = {"shape", "strides"}


def _fact(condition: Source) -> tuple[Source, str, Any] | None:
    """An array, and what the condition asks of it."""
    match condition.code, condition.parts:
        case "type({}) is {}", (Source() as array, np.ndarray):
            return array, "type", None
        case "{}.dtype == {}", (Source() as array, dtype):
            return array, "dtype", dtype
        case ("{}.flags.aligned" | "{}.flags.writeable") as code, (Source() as array,):
            return array, code.rpartition(".")[2], None
        case "{} == {}", (Source("{}.shape" | "{}.strides" as code, (array,)), tuple() as sizes):
            return array, code.rpartition(".")[2], sizes
    return None


def _inside(condition: Source, seen: set[Source]) -> list[Source]:
    """The sources that it is made from, without looking into those that were met before."""
    found, pending = [], [condition]
    while pending:
        parts = [part for part in pending.pop().parts if isinstance(part, Source)]
        found += parts
        pending += [part for part in parts if part not in seen]
        seen.update(parts)
    return found
