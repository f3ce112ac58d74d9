"""Chooses what to save within a budget, so that the least has to be computed again: a knapsack."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from refcomp.errors import RefcompError

_DP_STEPS = 10_000
_MAX_BRANCHES = 200_000  # about a second; then the best so far is taken


@dataclass(frozen=True, eq=False)
class Candidate:
    """A value that the fastest partition saves."""

    name: str
    op: str
    nbytes: int
    recompute_cost: float  # in additions, if all the other candidates are saved


Solver: TypeAlias = Callable[[Sequence[Candidate], int], Iterable[Candidate]]


def _by_worth(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda each: -each.recompute_cost / max(each.nbytes, 1))


def greedy(candidates: Sequence[Candidate], budget_bytes: int) -> list[Candidate]:
    chosen = []
    for each in _by_worth(candidates):
        if each.nbytes <= budget_bytes:
            chosen.append(each)
            budget_bytes -= each.nbytes
    return chosen


def dynamic_programming(candidates: Sequence[Candidate], budget_bytes: int) -> list[Candidate]:
    """The best, once sizes are rounded up to a ten-thousandth of the budget."""
    common = int(np.gcd.reduce([each.nbytes for each in candidates] or [1]))
    unit = max(common, -(-budget_bytes // _DP_STEPS), 1)
    room, weights = budget_bytes // unit, [-(-each.nbytes // unit) for each in candidates]
    best, takes = np.zeros(room + 1), np.zeros((len(candidates), room + 1), bool)
    for k, (each, weight) in enumerate(zip(candidates, weights)):
        if weight <= room:
            taking = best[: room + 1 - weight] + each.recompute_cost
            takes[k, weight:] = taking >= best[weight:]
            best[weight:] = np.maximum(best[weight:], taking)
    chosen = []
    for k in reversed(range(len(candidates))):
        if takes[k, room]:
            chosen.append(candidates[k])
            room -= weights[k]
    return chosen


def integer_program(candidates: Sequence[Candidate], budget_bytes: int) -> list[Candidate]:
    """The best, by branch and bound on the linear relaxation."""
    items, best = _by_worth(candidates), greedy(candidates, budget_bytes)
    best_worth = sum(each.recompute_cost for each in best)

    def relaxed(first: int, room: int) -> float:
        worth = 0.0
        for each in items[first:]:
            if each.nbytes > room:
                return worth + each.recompute_cost * room / each.nbytes
            worth, room = worth + each.recompute_cost, room - each.nbytes
        return worth

    pending: list[tuple[int, int, float, tuple[Candidate, ...]]] = [(0, budget_bytes, 0.0, ())]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            break
        k, room, worth, chosen = pending.pop()
        if worth > best_worth:
            best, best_worth = list(chosen), worth
        if k < len(items) and worth + relaxed(k, room) > best_worth:
            this = items[k]
            # Layers repeat, and of equal items it only matters how many are taken.
            unlike = (
                j
                for j in range(k, len(items))
                if (items[j].nbytes, items[j].recompute_cost) != (this.nbytes, this.recompute_cost)
            )
            pending.append((next(unlike, len(items)), room, worth, chosen))
            if this.nbytes <= room:
                pending.append(
                    (k + 1, room - this.nbytes, worth + this.recompute_cost, (*chosen, this))
                )
    return best


SOLVERS: dict[str, Solver] = {"greedy": greedy, "dp": dynamic_programming, "ilp": integer_program}


@dataclass(frozen=True)
class Budget:
    """The user's options for the partitioner."""

    fraction: float = 1.0
    solver: str | Solver = "dp"

    def __post_init__(self) -> None:
        fraction: Any = self.fraction
        if (
            not isinstance(fraction, numbers.Real)
            or isinstance(fraction, bool)
            or not 0 <= self.fraction <= 1
        ):
            raise RefcompError(
                f"activation_memory_budget must be a number from 0 to 1, not {fraction!r}.",
                "1 saves what the fastest partition saves, and 0 only the inputs.",
            )
        if not callable(self.solver) and self.solver not in list(SOLVERS):
            raise RefcompError(
                f"There is no activation_memory_budget_solver {self.solver!r}.",
                'Use "greedy", "dp", "ilp", or a function of (candidates, budget_bytes).',
            )

    @property
    def key(self) -> tuple[float, str] | None:
        """For the cache. A function must vouch for itself, by a string in its `cache_key`."""
        if self.fraction == 1 or isinstance(self.solver, str):
            return float(self.fraction), self.solver if self.fraction < 1 else ""  # type: ignore[return-value]
        own = getattr(self.solver, "cache_key", None)
        return (float(self.fraction), f"function {own}") if isinstance(own, str) else None

    def choose(self, candidates: Sequence[Candidate], budget_bytes: int) -> set[Candidate]:
        solve = SOLVERS[self.solver] if isinstance(self.solver, str) else self.solver
        answer = solve(list(candidates), budget_bytes)
        advice = "It must return some of the candidates that it was given, within budget_bytes."
        items = list(answer) if isinstance(answer, Iterable) else [answer]
        for item in items:
            if not any(item is each for each in candidates):
                raise RefcompError(
                    f"The solver returned {item!r}, which is not a candidate.", advice
                )
        if (total := sum(each.nbytes for each in set(items))) > budget_bytes:
            raise RefcompError(
                f"The solver chose {total:,} bytes, which is over the budget of {budget_bytes:,}.",
                advice,
            )
        return set(items)
