"""One collective, as every rank must describe it."""

from __future__ import annotations

import enum
import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refcomp.errors import Location, RefcompError

DIGEST_BYTES = 8


class Pattern(enum.Enum):
    """Those that reduce add. Those that gather or scatter do so along the first axis."""

    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    BROADCAST = "broadcast"


def share(length: Any, rank: int, ranks: int) -> Any:
    """How much of a length, which may be symbolic, a rank has: as in `np.array_split`."""
    return (length + ranks - 1 - rank) // ranks


def start_of_share(length: int, rank: int, ranks: int) -> int:
    return length // ranks * rank + min(rank, length % ranks)


class Part(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of the whole array: after a gather, and before a scatter

    def shares(self, ranks: int) -> tuple[list[int], list[int]]:
        """Each rank's number of elements, and where those start."""
        row = math.prod(self.shape[1:])
        counts = [share(self.shape[0], rank, ranks) * row for rank in range(ranks)]
        return counts, [0, *itertools.accumulate(counts[:-1])]


@dataclass(frozen=True)
class Exchange:
    pattern: Pattern
    label: str  # what the user asked for
    parts: tuple[Part, ...]
    root: int = 0
    location: Location | None = None

    @functools.cached_property
    def terms(self) -> list[str]:
        """All that the ranks must agree on, for people to read."""
        return [self.label, *(f"{x.name} {x.dtype}{list(x.shape)}".strip() for x in self.parts)]

    @functools.cached_property
    def digest(self) -> bytes:
        text = repr((self.pattern.value, self.root, self.terms))
        return hashlib.blake2b(text.encode(), digest_size=DIGEST_BYTES).digest()

    def shapes(self, rank: int, ranks: int) -> tuple[list[tuple[int, ...]], ...]:
        """Of what a rank gives, and of what it gets."""
        whole = [part.shape for part in self.parts]
        if self.pattern in (Pattern.ALL_REDUCE, Pattern.BROADCAST):
            return whole, whole
        own = [(share(shape[0], rank, ranks), *shape[1:]) for shape in whole]
        return (own, whole) if self.pattern is Pattern.ALL_GATHER else (whole, own)


# The last thing that a rank says, so that the others do not wait for it.
LEAVING = Exchange(Pattern.ALL_REDUCE, "the end of its program", ())

_MOST_SHOWN = 8


def disagreement(said: Sequence[tuple[list[str], str]], location: Location | None) -> RefcompError:
    """From each rank's terms and line. Of many arrays, the first that differs is shown."""
    columns = list(itertools.zip_longest(*(terms for terms, _ in said)))
    differing = next((k for k, each in enumerate(columns) if k and len(set(each)) > 1), 1)
    ranks: dict[str, list[int]] = {}
    for rank, (terms, line) in enumerate(said):
        arrays = terms[differing : differing + 1] or ["no more arrays"] * bool(terms[1:])
        ranks.setdefault(" with ".join([terms[0], *arrays]) + line, []).append(rank)
    lines = [
        f"    {_named(group)}: {text}"
        for text, group in sorted(ranks.items(), key=lambda pair: len(pair[1]))[:_MOST_SHOWN]
    ]
    return RefcompError(
        "\n".join(["The ranks disagree on their next collective. They have reached:", *lines]),
        "Every rank must make the same collectives in the same order, with the same shapes and "
        "dtypes. Using a sharded array is one.",
        location,
    )


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_SHOWN} more" * (len(ranks) > _MOST_SHOWN)
    return ", ".join(f"rank {rank}" for rank in ranks[:_MOST_SHOWN]) + more
