"""`np.einsum`, as matrix products in the order that NumPy's own planner finds."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from refcomp.numpy_api.broadcasting import broadcast_shapes
from refcomp.numpy_api.composing import Namespace, composes, fresh
from refcomp.numpy_api.traced import concrete, integer, probe
from refcomp.shapes.affine import Size
from refcomp.shapes.guesses import typical

Labelled = tuple[Any, str]  # an array, and a letter for each axis

_MOST_FOR_THE_BEST_PATH = 5  # operands. That search takes factorial time.


def _spelled_out(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """With letters in place of each ellipsis, and the result's if they are left out."""
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms, spare = given.split(","), "".join(x for x in string.ascii_letters if x not in given)
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    most = max(counts)
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    terms = [term.replace("...", spare[most - n : most]) for term, n in zip(terms, counts)]
    return terms, result.replace("...", spare[:most])


def _subscripts(lists: Any) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if k is ... else letters[k] for k in concrete(lists))


def _without_repeats(x: Any, letters: str) -> Labelled:
    while twice := next((k for k in letters if letters.count(k) > 1), ""):
        first, second = letters.index(twice), letters.rindex(twice)
        if x.shape[first] != x.shape[second]:
            raise ValueError(f"dimensions for collapsing index '{twice}' don't match")
        x = np.diagonal(x, 0, first, second)
        letters = letters[:first] + letters[first + 1 : second] + letters[second + 1 :] + twice
    return x, letters


def _summed(x: Any, letters: str, kept: str) -> Labelled:
    axes = tuple(k for k, letter in enumerate(letters) if letter not in kept)
    return x.sum(axes, x.dtype) if axes else x, "".join(k for k in letters if k in kept)


def _arranged(x: Any, letters: str, wanted: str) -> Any:
    """With an axis of one element for each letter that it lacks."""
    x = np.transpose(x, [letters.index(k) for k in wanted if k in letters])
    return x[(*(slice(None) if k in letters else None for k in wanted), ...)]


def _contracted(sizes: dict[str, Any], a: Labelled, b: Labelled, kept: str) -> Labelled:
    (x, first), (y, second) = _summed(*a, kept + b[1]), _summed(*b, kept + a[1])
    batch, inner = ("".join(k for k in first if k in second and (k in kept) == f) for f in (1, 0))
    rows = "".join(k for k in first if k not in second)
    columns = "".join(k for k in second if k not in first)
    if not (inner and (rows or columns)):
        every = batch + rows + columns + inner
        return _summed(_arranged(x, first, every) * _arranged(y, second, every), every, kept)

    def matrices(x: Any, letters: str, *groups: str) -> Any:
        lengths = [math.prod(sizes[k] for k in group) for group in (*batch, *groups)]
        return _arranged(x, letters, batch + "".join(groups)).reshape(lengths)

    product = matrices(x, first, rows, inner) @ matrices(y, second, inner, columns)
    return product.reshape([sizes[k] for k in batch + rows + columns]), batch + rows + columns


def _path(parts: list[Labelled], result: str) -> Any:
    phantoms = [np.broadcast_to(0.0, [min(typical(n), 2**20) for n in x.sizes]) for x, _ in parts]
    search = "optimal" if len(parts) <= _MOST_FOR_THE_BEST_PATH else "greedy"
    subscripts = f"{','.join(letters for _, letters in parts)}->{result}"
    return np.einsum_path(subscripts, *phantoms, optimize=(search, 2**62))[0][1:]


@composes(np.einsum, folds=False)
def einsum(xp: Namespace, *given: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if given and not isinstance(given[0], str):
        subscripts = ",".join(map(_subscripts, given[1::2]))
        subscripts += f"->{_subscripts(given[-1])}" if len(given) % 2 else ""
        given = subscripts, *given[: len(given) - len(given) % 2 : 2]
    arrays = [xp.asarray(x) for x in given[1:]]
    like = probe(np.einsum, *given[:1], *arrays, dtype=dtype)
    terms, result = _spelled_out(given[0], [x.ndim for x in arrays])
    parts = list(map(_without_repeats, arrays, terms))
    if len(parts) == 1 and len(parts[0][1]) == len(result) > 0:  # NumPy gives a view
        return _arranged(*parts[0], result)
    found: dict[str, list[Size]] = {}
    for x, letters in parts:
        for letter, n in zip(letters, x.sizes):
            found.setdefault(letter, []).append(n)
    common = {
        k: broadcast_shapes(xp.recorder, *((n,) for n in each))[0] for k, each in found.items()
    }
    sizes = {k: integer(xp.recorder, n) for k, n in common.items()}
    parts = [
        (np.broadcast_to(x.astype(like.dtype, copy=False), [sizes[k] for k in letters]), letters)
        for x, letters in parts
    ]
    for chosen in _path(parts, result) if len(parts) > 2 else [range(len(parts))]:
        taken = [parts.pop(k) for k in sorted(chosen, reverse=True)][::-1]
        while len(taken) > 1:
            kept = result + "".join(letters for _, letters in (*parts, *taken[2:]))
            taken[:2] = [_contracted(sizes, taken[0], taken[1], kept)]
        parts += taken
    return fresh(_arranged(*_summed(*parts[0], result), result), like)
