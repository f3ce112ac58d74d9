"""What each method of NumPy's generators gives, for its arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.custom import ArraySpec
from refcomp.errors import RefcompError
from refcomp.ir.types import FLOAT64, INT64, Kind
from refcomp.numpy_api.broadcasting import broadcast_shapes
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Traced, as_array, concrete, extent_of, integer, operand
from refcomp.shapes.affine import Shape, maximum
from refcomp.shapes.environment import Relation

_FLOATS = """beta chisquare exponential f gamma gumbel laplace logistic lognormal normal pareto
    power noncentral_chisquare noncentral_f rand randn random random_sample rayleigh standard_cauchy
    standard_exponential standard_gamma standard_normal standard_t triangular uniform vonmises wald
    weibull dirichlet multivariate_normal""".split()
_INTEGERS = """binomial geometric hypergeometric integers logseries negative_binomial poisson
    randint zipf multinomial multivariate_hypergeometric""".split()
NAMES = {*_FLOATS, *_INTEGERS, "choice", "permutation", "permuted", "shuffle", "seed"}

# These draw a vector as long as the last axis of this argument.
_VECTORS = {"dirichlet": "alpha", "multinomial": "pvals", "multivariate_normal": "mean"}
_VECTORS["multivariate_hypergeometric"] = "colors"
_SETTINGS = {"size", "dtype", "out", "method", "endpoint", "args", "cov", "check_valid", "tol"}


@dataclass(frozen=True)
class Result:
    spec: ArraySpec | None
    finish: Callable[[Any], Any] = lambda drawn: drawn  # from the call's result to the method's
    written: str = ""  # the parameter


def result_of(recorder: Recorder, cls: type, name: str, given: dict[str, Any]) -> Result:
    """`given` are the arguments by name."""
    if name == "seed":
        return Result(None)
    if name == "shuffle" or "out" in given:
        key = "out" if "out" in given else "x"
        if not (isinstance(given[key], Traced) and given[key].kind is Kind.ARRAY):
            raise RefcompError(f"{name} can only write to an array here.", "Pass an array.")
        return Result(None, lambda _: given.get("out"), key)
    arrays = {key: operand(recorder, x) for key, x in given.items() if key not in _SETTINGS}
    size = given.get("size", given.get("args"))
    shape = None if size is None else _shape(recorder, size)
    if name in ("choice", "permutation", "permuted"):
        x, axis = next(iter(arrays.values())), concrete(given.get("axis", 0))
        is_count, sizes = not x.sizes, x.sizes
        if name != "choice":
            whole = _shape(recorder, x, clipped=True) if is_count else sizes
            dtype = (
                np.result_type(x.dtype, INT64)
                if is_count and cls.__name__ != "Generator"
                else INT64
            )
            return _result(recorder, whole, dtype if is_count else x.dtype, False, True)
        axis = np.lib.array_utils.normalize_axis_index(axis, len(sizes) or 1)
        whole = (*sizes[:axis], *(shape or ()), *sizes[axis + 1 :])
        return _result(recorder, whole, INT64 if is_count else x.dtype, is_count, size is not None)
    asked = concrete(given.get("dtype", int if name == "randint" else None))
    dtype = np.dtype(asked or (FLOAT64 if name in _FLOATS else INT64))
    last = _VECTORS.get(name)
    parts = [x.sizes[:-1] if key == last else x.sizes for key, x in arrays.items()]
    whole = broadcast_shapes(recorder, *parts) if shape is None else shape
    whole = (*whole, *(arrays[last].sizes[-1:] if last else ()))
    is_python = (
        name not in ("integers", "randint") or asked in (int, bool) and isinstance(asked, type)
    )
    if name in _FLOATS and not whole and size is None:
        dtype = FLOAT64
    return _result(recorder, whole, dtype, is_python, size is not None)


def _shape(recorder: Recorder, size: Any, clipped: bool = False) -> Shape:
    is_many = isinstance(size, tuple | list) or (isinstance(size, Traced) and size.sizes)
    shape = tuple(extent_of(recorder, n) for n in (size if is_many else [size]))
    if clipped:
        return tuple(maximum(n, 0) for n in shape)
    relations = [Relation(n, ">=", 0) for n in shape]
    recorder.require(relations, ValueError, "negative dimensions are not allowed")
    return shape


def _result(
    recorder: Recorder, shape: Shape, dtype: Any, is_python: bool, is_array: bool
) -> Result:
    spec = ArraySpec([integer(recorder, n) for n in shape], dtype)
    if is_array or shape:
        return Result(spec, lambda drawn: as_array(recorder, drawn))
    return Result(spec, lambda drawn: drawn.item() if is_python else drawn)
