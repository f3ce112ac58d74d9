"""The error function from arithmetic and `exp`, so that every emitter has it in vectors."""

from __future__ import annotations

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT32, FLOAT64

# From derive_coefficients.py, with the lowest power first.
# Below 1, erf(x) = x + x P(x^2).
_NEAR = {
    FLOAT32: """0.12837917 -0.37612626 0.112836 -0.026854444 0.005189535 -0.00080208393
        7.8891135e-05""",
    FLOAT64: """0.12837916709551256 -0.3761263890318355 0.11283791670945251
        -0.026866170643275913 0.005223977607421526 -0.0008548325989625486 0.00012055295318893576
        -1.4924744641022329e-05 1.644751748978055e-06 -1.6209175036462416e-07
        1.372297456553698e-08 -7.801189044784352e-10""",
}
# From there on, erf(x) = 1 - e^(-x^2) P(2 / (2 + x)).
_FAR = {
    FLOAT32: """0.0017202295 0.26060918 0.39359108 -0.058816902 0.63174504 -0.2290837""",
    FLOAT64: """-1.9455055975991404e-06 0.28215344006176796 0.2812865137073297
        0.25356738999450357 0.13855023174818887 0.233577131580216 -0.4341212174297738
        0.8328460539465895 -1.3465259434240662 1.218727883909035 -0.5488388284283707
        0.053999993823131004 0.05006084650942264 -0.015282957505544195""",
}
_ROUNDS_TO_ONE = {FLOAT32: 4, FLOAT64: 6}


def erf(x: Term) -> Term:
    size = x.call(np.minimum, abs(x), _ROUNDS_TO_ONE[x.dtype])
    square = size * size
    near = size + size * _polynomial(square, _NEAR[x.dtype])
    far = 1 - (-square).call(np.exp) * _polynomial(2 / (size + 2), _FAR[x.dtype])
    return x.call(np.copysign, (size < 1).select(near, far), x)


def _polynomial(x: Term, table: str) -> Term:
    *lower, highest = map(float, table.split())
    total = x.constant(highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total
