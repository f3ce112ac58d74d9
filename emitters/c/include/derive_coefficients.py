"""Prints coefficients.h or, given `erf`, the tables of refcomp/passes/decompose_erf.py.

It needs mpmath, and is run by hand when a polynomial has to change.
"""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from mpmath import mp

Real = Any
mp.prec = 300

PRECISION = {"f32": 24, "f64": 53}
GRID_POINTS = 600
EXCHANGES = 6


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +value


def split(value: Real, *widths: int) -> list[Real]:
    """Numbers of these widths in bits, whose sum is as near to `value` as can be."""
    parts: list[Real] = []
    for width in widths:
        parts.append(rounded(value - sum(parts), width))
    return parts


def extremes(errors: list[Real]) -> list[int]:
    """Where the error peaks within each run of one sign."""
    peaks = [0]
    for index, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(index)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = index
    return peaks


def minimax(
    target: Callable[[Real], Real], power: int, low: Real, high: Real, terms: int
) -> tuple[list[Real], Real]:
    """By Remez's exchange, the P with the least greatest |x|^power * |P(x) - target(x)|."""
    steps = (mp.cospi((index + 0.5) / GRID_POINTS) for index in range(GRID_POINTS))
    grid = [(high + low) / 2 - (high - low) / 2 * step for step in steps]
    values = [target(x) for x in grid]
    nodes = [(2 * index + 1) * GRID_POINTS // (2 * terms + 2) for index in range(terms + 1)]
    for _ in range(EXCHANGES):
        rows = [
            [*(grid[node] ** degree for degree in range(terms)), sign / abs(grid[node]) ** power]
            for node, sign in zip(nodes, [1, -1] * terms)
        ]
        *coefficients, _ = mp.lu_solve(rows, [values[node] for node in nodes])
        errors = [
            (mp.polyval(coefficients[::-1], x) - value) * abs(x) ** power
            for x, value in zip(grid, values)
        ]
        nodes = extremes(errors)
        while len(nodes) > terms + 1:
            nodes.pop(0 if abs(errors[nodes[0]]) < abs(errors[nodes[-1]]) else -1)
    return coefficients, max(map(abs, errors))


def odd(function: Callable[[Real], Real], slope: int = 1) -> Callable[[Real], Real]:
    """The P for which function(x) = slope * x + x^3 P(x^2)."""
    return lambda square: (function(mp.sqrt(square)) / mp.sqrt(square) - slope) / square


# The ranges have a margin, since the reductions choose n with rounded arithmetic.
# Each row: name, form, P, the power that weights its error, range, terms for f32 and for f64.
POLYNOMIALS: list[tuple[str, str, Callable[[Real], Real], int, float, float, tuple[int, int]]] = [
    (
        "exp",
        "e^x = 1 + x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        1,
        -0.347,
        0.347,
        (5, 10),
    ),
    (
        "log",
        "2 arctanh(x) = 2x + x^3 P(x^2)",
        odd(lambda x: 2 * mp.atanh(x), 2),
        1,
        0,
        0.0295,
        (3, 7),
    ),
    (
        "long_log",
        "2 arctanh(x) = 2x + 2x^3 / 3 + x^5 P(x^2)",
        lambda square: (odd(lambda x: 2 * mp.atanh(x), 2)(square) - mp.mpf(2) / 3) / square,
        2,
        0,
        0.0295,
        (0, 7),
    ),
    ("sin", "sin(x) = x + x^3 P(x^2)", odd(mp.sin), 1, 0, 0.63, (3, 6)),
    (
        "cos",
        "cos(x) = 1 - x^2 / 2 + x^4 P(x^2)",
        lambda square: (mp.cos(mp.sqrt(square)) - 1 + square / 2) / square**2,
        2,
        0,
        0.63,
        (3, 6),
    ),
    ("arcsin", "arcsin(x) = x + x^3 P(x^2)", odd(mp.asin), 1, 0, 0.25, (5, 12)),
    ("arctan", "arctan(x) = x + x^3 P(x^2)", odd(mp.atan), 1, 0, 1, (8, 20)),
]


def literal(value: Real, type_name: str) -> str:
    mantissa, exponent = float(rounded(value, PRECISION[type_name])).hex().split("p")
    return f"{mantissa.rstrip('0')}p{exponent}{'f' if type_name == 'f32' else ''}"


def table(name: str, type_name: str, values: list[Real]) -> str:
    body = ", ".join(literal(value, type_name) for value in values)
    lines = textwrap.fill(body, 100, initial_indent="    ", subsequent_indent="    ")
    return f"static const {type_name} rc_{name}_{type_name}[] = {{\n{lines}\n}};"


def declarations(type_name: str) -> Iterator[str]:
    bits, is_double = PRECISION[type_name], type_name == "f64"
    constants = {
        "ln_2": mp.ln2,
        "log2_e": 1 / mp.ln2,
        "log10_e": 1 / mp.ln10,
        "sqrt_half": mp.sqrt(0.5),
        "two_over_pi": 2 / mp.pi,
    }
    # A high part leaves room for the bits of any exponent that multiplies it.
    for name, value in [("ln_2", mp.ln2), ("log10_2", mp.log10(2))]:
        parts = split(value, bits - (11 if is_double else 8), bits)
        constants[f"{name}_high"], constants[f"{name}_low"] = parts
    for name, value in constants.items():
        yield f"static const {type_name} rc_{name}_{type_name} = {literal(value, type_name)};"
    yield table("half_pi_parts", type_name, split(mp.pi / 2, bits, bits, bits))
    short = bits - (20 if is_double else 10)
    yield table("half_pi_short_parts", type_name, split(mp.pi / 2, short, short, short, bits))
    for name, form, target, power, low, high, terms in POLYNOMIALS:
        if not terms[is_double]:
            continue
        coefficients, error = minimax(target, power, mp.mpf(low), mp.mpf(high), terms[is_double])
        yield f"/* {form}, within 2^{float(mp.log(error, 2)):.1f} */"
        yield table(name, type_name, coefficients)


def erf_tables() -> Iterator[list[float]]:
    """Near zero and far from it, for f32 and then for f64."""

    def near(square: Real) -> Real:
        return mp.erf(mp.sqrt(square)) / mp.sqrt(square) - 1

    def far(t: Real) -> Real:
        return mp.erfc(2 / t - 2) * mp.exp((2 / t - 2) ** 2)

    # The twelfth power stands in for e^(-x^2), by which the error of `far` is multiplied.
    for bits, near_terms, far_terms, end in [(24, 7, 6, 4), (53, 12, 14, 6)]:
        for coefficients, _ in (
            minimax(near, 0, mp.mpf(0), mp.mpf(1), near_terms),
            minimax(far, 12, mp.mpf(2) / (2 + end), mp.mpf(2) / 3, far_terms),
        ):
            yield [float(rounded(each, bits)) for each in coefficients]


if __name__ == "__main__" and sys.argv[1:] == ["erf"]:
    print(*erf_tables(), sep="\n")
elif __name__ == "__main__":
    print("/* Printed by derive_coefficients.py. Polynomials list the lowest power first. */")
    print('#pragma once\n#include "base.h"')
    for name in PRECISION:
        print("", *declarations(name), sep="\n")
