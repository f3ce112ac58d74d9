"""How far a compiled array may be from NumPy's, and the comparison of two arrays' elements."""

from dataclasses import dataclass

import numpy as np

from conformance.dtypes import Array, DType, float_info, is_float, wider


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in finite floats. Integers, NaN and infinity get none.

    `ulps` are units in the last place of the true value, or of `floor` if that is larger, for ops
    whose terms can cancel. `signed_zeros` is off where NumPy leaves a zero's sign to the platform.
    """

    ulps: float = 0
    signed_zeros: bool = True
    floor: float = 0

    def describe(self) -> str:
        floor = f" at {self.floor:g} or more" if self.floor else ""
        return f"{self.ulps:g} ulp{floor}{'' if self.signed_zeros else ', either zero'}"


EXACT = Tolerance()
EXACT_BUT_ZEROS = Tolerance(signed_zeros=False)


def first_difference(
    expected: Array, actual: Array, tolerance: Tolerance, precise: Array | None = None
) -> str | None:
    """Describe the first wrong element of `actual`, which has the shape and dtype of `expected`.

    An element is right if it is NumPy's, or within the tolerance of `precise`, the result in a
    higher precision. Without one, the tolerance is measured from NumPy's.
    """
    with np.errstate(all="ignore"):
        if is_float(expected.dtype):
            wrong = ~_floats_agree(expected, actual, tolerance, precise)
        elif expected.dtype.kind == "c":
            wrong = ~_floats_agree(expected.real, actual.real, tolerance, None)
            wrong |= ~_floats_agree(expected.imag, actual.imag, tolerance, None)
        else:
            wrong = np.asarray(expected != actual)
    if not wrong.any():
        return None
    index = tuple(int(position) for position in np.argwhere(wrong)[0])
    return (
        f"{expected.dtype} element {list(index)} is {actual[index].item()!r}, "
        f"not {expected[index].item()!r} ({wrong.sum()} of {wrong.size} differ)"
    )


def _floats_agree(
    expected: Array, actual: Array, tolerance: Tolerance, precise: Array | None
) -> Array:
    dtype = expected.dtype
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    agree = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    if tolerance.ulps:
        truth = (expected if precise is None else precise).astype(wider(dtype))
        rounded = truth.astype(dtype).astype(np.float64)
        bound = tolerance.ulps * _unit(np.maximum(abs(truth), tolerance.floor), dtype)
        agree |= (actual == rounded) | (np.isfinite(rounded) & (abs(actual - truth) <= bound))
    if tolerance.signed_zeros:
        agree &= (expected != 0) | (actual != 0) | (np.signbit(expected) == np.signbit(actual))
    return np.asarray(agree)


def _unit(magnitude: Array, dtype: DType) -> Array:
    """The gap between neighbouring values of `dtype` at each magnitude."""
    info = float_info(dtype)
    _, exponent = np.frexp(np.maximum(magnitude, float(info.tiny)))
    return np.asarray(np.ldexp(np.ones_like(magnitude), exponent - 1 - info.nmant))
