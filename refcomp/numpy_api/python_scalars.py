"""Python floats and bools that come out of arrays, such as `float(x.sum())`, and the `math` module.

Python raises where NumPy gives infinity or NaN, so these add run-time checks.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, FLOAT64, INT64, Kind, is_complex, is_float
from refcomp.numpy_api.broadcasting import recorder_of
from refcomp.numpy_api.integers import TOO_LARGE, compare
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Condition, HostScalar, Traced, integer, new, operand
from refcomp.shapes.environment import Relation

_NEVER_RAISE = [np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute]
_DIVISIONS = {
    np.divide: "float division by zero",
    np.floor_divide: "float floor division by zero",
    np.remainder: "float modulo by zero",
}
_MATH_NAMES = """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs cbrt asin
    acos atan asinh acosh atanh degrees radians isnan isinf isfinite atan2 hypot copysign fmod
    pow"""
_MATH = {getattr(math, name): getattr(np, name) for name in _MATH_NAMES.split()}
_CAN_OVERFLOW = [np.exp, np.exp2, np.expm1, np.sinh, np.cosh, np.power]
_ROUNDINGS = {int: np.trunc, round: np.rint, math.floor: np.floor, math.ceil: np.ceil}
_ROUNDINGS[math.trunc] = np.trunc


def operate(ufunc: np.ufunc, *operands: Traced) -> Any:
    if any(is_complex(x.dtype) for x in operands):
        return _operate_on_complex(ufunc, *operands)
    if ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        if all(x.dtype == BOOL for x in operands):
            return Condition(operands[0].term.call(ufunc, *(x.term for x in operands)))
    if ufunc is np.divmod:
        return operate(np.floor_divide, *operands), operate(np.remainder, *operands)
    if ufunc not in (np.power, *_DIVISIONS, *_NEVER_RAISE, *COMPARISONS):
        raise TypeError(f"unsupported operand type(s) for {ufunc.__name__}: 'float'")
    terms = [x.converted(FLOAT64) for x in operands]
    result, recorder = terms[0].call(ufunc, *terms), operands[0].recorder
    if ufunc in _DIVISIONS and not _is_nonzero(operands[1]):
        recorder.check(terms[1].differs(0), ZeroDivisionError, _DIVISIONS[ufunc])
    if ufunc is np.power:
        _check_power(result, *terms)
    return new(result, kind=Kind.PYTHON)


def _operate_on_complex(ufunc: np.ufunc, *operands: Traced) -> Any:
    if ufunc not in (*_NEVER_RAISE, np.divide, np.power, np.conjugate, np.equal, np.not_equal):
        raise TypeError(f"unsupported operand type(s) for {ufunc.__name__}: 'complex'")
    terms = [x.converted(np.dtype(complex)) for x in operands]
    result, check = terms[0].call(ufunc, *terms), operands[0].recorder.check
    if ufunc is np.divide:
        check(terms[1].differs(0), ZeroDivisionError, "complex division by zero")
    if ufunc is np.power:
        is_plain = (terms[1] >= 0) & terms[1].emit(ops.Imaginary(), terms[1]).equals(0)
        message = "0.0 to a negative or complex power"
        check(terms[0].differs(0) | is_plain, ZeroDivisionError, message)
    if ufunc in (np.power, np.absolute):
        is_given = ~(terms[0].call(np.isfinite) & terms[-1].call(np.isfinite))
        check(is_given | result.call(np.isfinite), OverflowError, "complex result too large")
    return new(result, kind=Kind.PYTHON)


def _is_nonzero(x: Traced) -> bool:
    return x.dtype == INT64 and x.recorder.shapes.proves(Relation(x.as_size(), "!=", 0))


def _check_power(result: Term, base: Term, exponent: Term) -> None:
    check, finite = recorder_of(result).check, base.call(np.isfinite) & exponent.call(np.isfinite)
    message = "0.0 cannot be raised to a negative power"
    check(~(finite & base.equals(0) & (exponent < 0)), ZeroDivisionError, message)
    message = "A negative Python float to a fractional power is complex, which is not supported."
    check(~(finite & result.call(np.isnan)), RefcompError, message)
    check(~(finite & result.call(np.isinf)), OverflowError, "Numerical result out of range")


def only_element(x: Traced) -> Term:
    """Of an array that is converted to a number."""
    message = "only an array of size 1 can be converted to a Python scalar, not one of size {}"
    if any(not isinstance(size, int) for size in x.sizes):
        x.recorder.require([Relation(x.count, "==", 1)], ValueError, message, x.count)
    return x.term.reshape(())


def truth(x: Any) -> bool | Condition:
    """`bool(x)`, which may have to wait until run time."""
    if isinstance(x, Condition) and not x.is_known():
        return x
    if isinstance(x, Traced) and x.kind is Kind.PYTHON and x.dtype == INT64:
        return compare(x.recorder, Relation(x.as_size(), "!=", 0))
    if not isinstance(x, Traced) or isinstance(x, HostScalar) or x.is_known():
        return bool(x)
    bool(x.miniature(unknown=1))  # NumPy's error for several elements
    return Condition(only_element(x).astype(BOOL))


def negation(test: bool | Condition) -> bool | Condition:
    if isinstance(test, bool):
        return not test
    return Condition(~test.term, test.if_false, test.if_true)


def to_python(x: Traced, convert: Any) -> Any:
    """`float(x)`, `int(x)`, `x.item()` and their kin."""
    if isinstance(x, HostScalar):
        return x.compute(convert, x)
    if x.is_known():
        return convert(x.concrete())
    wanted = type(convert(x.miniature(unknown=1)))
    if wanted is bool:
        return truth(x)
    term, recorder = only_element(x), x.recorder
    if wanted in (float, complex):
        return new(term.astype(np.dtype(wanted)), kind=Kind.PYTHON)
    if is_complex(x.dtype):
        return to_python(new(term.astype(FLOAT64), kind=Kind.SCALAR), convert)
    if not is_float(x.dtype):
        if x.dtype == np.uint64:
            recorder.check(term < 2**63, OverflowError, TOO_LARGE)
        return integer(recorder, (new(term, kind=Kind.SCALAR) if x.sizes else x).as_size())
    whole = term.astype(FLOAT64).call(_ROUNDINGS[convert])
    recorder.check(whole.equals(whole), ValueError, "cannot convert float NaN to integer")
    recorder.check(abs(whole) < np.inf, OverflowError, "cannot convert float infinity to integer")
    recorder.check((whole >= -(2.0**63)) & (whole < 2.0**63), OverflowError, TOO_LARGE)
    return integer(recorder, new(whole.astype(INT64), kind=Kind.SCALAR).as_size())


def to_complex(recorder: Recorder, real: Any, imag: Any = None) -> Any:
    """`complex(real, imag)`."""
    if imag is None:
        return to_python(operand(recorder, real), complex)
    a, b = (operand(recorder, x) for x in (real, imag))
    if is_complex(a.dtype) or is_complex(b.dtype):
        return to_complex(recorder, a) + to_complex(recorder, b) * 1j
    re, im = (operand(recorder, to_python(x, float)).term for x in (a, b))
    return new(re.emit(ops.Complex(), re, im), kind=Kind.PYTHON)


def call_math(recorder: Recorder, function: Any, *args: Any) -> Any:
    """A function of the `math` module."""
    if function in _ROUNDINGS and len(args) == 1:
        return to_python(args[0], function)
    if function is math.log and len(args) == 2:
        return call_math(recorder, math.log, args[0]) / call_math(recorder, math.log, args[1])
    if function is math.erf and len(args) == 1:
        x = operand(recorder, to_python(args[0], float)).term
        return new(x.emit(ops.Erf(), x), kind=Kind.PYTHON)
    if function not in _MATH or len(args) != _MATH[function].nin:
        raise RefcompError(
            f"math.{function.__name__} is not supported on a number that is computed at run time.",
            "Keep the value a NumPy scalar, and use the NumPy function.",
        )
    ufunc = _MATH[function]
    terms = [operand(recorder, to_python(operand(recorder, x), float)).term for x in args]
    y = terms[0].call(ufunc, *terms)
    if y.dtype == FLOAT64 and ufunc not in (np.hypot, np.degrees):
        invalid = y.call(np.isnan) & ~terms[0].call(np.isnan) & ~terms[-1].call(np.isnan)
        infinite = y.call(np.isinf) & terms[0].call(np.isfinite) & terms[-1].call(np.isfinite)
        is_pole = infinite & terms[0].equals(0) if ufunc in _CAN_OVERFLOW else infinite
        recorder.check(~(invalid | is_pole), ValueError, "math domain error")
        if ufunc in _CAN_OVERFLOW:
            recorder.check(~infinite, OverflowError, "math range error")
    return new(y, kind=Kind.PYTHON)
