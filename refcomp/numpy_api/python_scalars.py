"""Arithmetic on a Python float that came out of an array, such as `float(x.sum())`.

Python raises where NumPy gives infinity or NaN, so these add run-time checks.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.types import FLOAT64, Kind
from refcomp.numpy_api.dispatch import on_host
from refcomp.numpy_api.traced import HostScalar, Traced, new

_NEVER_RAISE = [np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute]
_MATH_NAMES = "sqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs"
_MATH = {getattr(math, name): getattr(np, name) for name in _MATH_NAMES.split()}
_CAN_OVERFLOW = [np.exp, np.expm1, np.sinh, np.cosh]


def operate(ufunc: np.ufunc, *operands: Traced) -> Traced:
    is_square = (
        ufunc is np.power
        and isinstance(operands[1], HostScalar)
        and on_host(operator.eq, operands[1], 2)
    )
    is_float = any(x.dtype == FLOAT64 for x in operands)
    if not is_float or not (is_square or ufunc in (np.divide, *_NEVER_RAISE, *COMPARISONS)):
        raise _unsupported(f"Python's {ufunc.__name__}")
    terms = [x.converted(FLOAT64) for x in operands]
    result, recorder = terms[0].call(ufunc, *terms), operands[0].recorder
    if ufunc is np.divide:
        recorder.check(terms[1].differs(0), ZeroDivisionError, "float division by zero")
    if is_square:
        overflows = result.call(np.isinf) & terms[0].call(np.isfinite)
        recorder.check(~overflows, OverflowError, "Numerical result out of range")
    return new(result, kind=Kind.PYTHON)


def call_math(function: Any, *args: Any) -> Traced:
    """A function of the `math` module."""
    if function not in _MATH or len(args) != 1:
        raise _unsupported(f"math.{function.__name__}")
    (argument,), ufunc = args, _MATH[function]
    float(argument.miniature())  # an array of several elements is a TypeError
    x = argument.term.reshape(()).astype(FLOAT64)
    y = x.call(ufunc)
    invalid = y.call(np.isnan) & ~x.call(np.isnan)
    infinite = y.call(np.isinf) & x.call(np.isfinite)
    if ufunc in _CAN_OVERFLOW:
        argument.recorder.check(~infinite, OverflowError, "math range error")
    else:
        argument.recorder.check(~(invalid | infinite), ValueError, "math domain error")
    return new(y, kind=Kind.PYTHON)


def _unsupported(what: str) -> RefcompError:
    return RefcompError(
        f"{what} is not supported on a number that comes from an array.",
        "Keep the value a NumPy scalar, and use the NumPy function.",
    )
