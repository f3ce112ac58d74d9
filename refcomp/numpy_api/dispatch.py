"""Decides how a call to NumPy is handled: in Python, by a lowering, as a constant, or never."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from refcomp.errors import RefcompError
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Foreign,
    HostScalar,
    Lowering,
    Traced,
    concrete,
    constant,
    lowerings,
)

Function = Callable[..., Any]

scipy_lowerings: dict[Any, Lowering] = {}  # by their names in scipy.special, or else np.ufunc

_ArrayFunction: Any = type(np.sum)
_SAVES_FILES = {np.save, np.savez, np.savez_compressed, np.savetxt}
# Pure functions that take no array, and so are not array functions to NumPy.
_OTHER_PURE_NAMES = """bartlett blackman broadcast_shapes diag_indices dtype finfo fromfunction
    hamming hanning identity eye iinfo indices isdtype isscalar issubdtype kaiser promote_types tri
    tril_indices triu_indices"""
_OTHER_PURE = {getattr(np, name) for name in _OTHER_PURE_NAMES.split()}
# Of scalars these give a scalar, as ufuncs do.
_KEEP_SCALARS = {
    np.isclose,
    np.allclose,
    np.round,
    np.around,
    np.clip,
    np.real,
    np.imag,
    np.nan_to_num,
}
_PLAIN = (bool, int, float, complex, str, bytes, range, type, np.generic, np.dtype, np.ndarray)


def is_numpy(function: Any) -> bool:
    """Whether `call` is the one to handle this function."""
    if isinstance(function, np.ufunc | _ArrayFunction) or is_scalar_type(function):
        return True
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return True
    if function in lowerings or function in _OTHER_PURE or _of_scipy(function):
        return True
    return getattr(function, "__module__", "") == "numpy.fft"


def is_scalar_type(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, np.generic)


def is_erf(function: Any) -> bool:
    """Whether it is SciPy's. SciPy is no dependency, and takes longer to import than refcomp."""
    return function is getattr(sys.modules.get("scipy.special"), "erf", is_erf)


def _of_scipy(function: Any) -> Lowering | None:
    name, module = getattr(function, "__name__", ""), sys.modules.get("scipy.special")
    if not (module and isinstance(name, str) and vars(module).get(name) is function):
        return None
    if isinstance(function, np.ufunc) and name not in scipy_lowerings:
        return functools.partial(scipy_lowerings[np.ufunc], function)
    return scipy_lowerings.get(name)


def call(recorder: Recorder, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
    args, kwargs = tuple(map(_unwrapped, args)), {k: _unwrapped(x) for k, x in kwargs.items()}
    if any(isinstance(x, Foreign) for x in leaves((args, kwargs))):
        if (result := recorder.overridden(function, args, kwargs)) is not NotImplemented:
            return result
        args = with_gathered(args)
    takes_scalars = isinstance(function, np.ufunc) or is_scalar_type(function)
    if takes_scalars and not kwargs and all(map(is_on_host, args)):
        return on_host(function, *args)
    if function in _KEEP_SCALARS and all(map(is_on_host, [*args, *kwargs.values()])):
        return on_host(functools.partial(function, **concrete(kwargs)), *args)
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        function, args = getattr(np.ufunc, function.__name__), (ufunc, *args)
    elif is_scalar_type(function):
        function, args = np.generic, (function, *args)
    elif is_erf(function):
        function, args = np.ufunc.__call__, (function, *args)
    if (lowering := lowerings.get(function) or _of_scipy(function)) is None:
        if function not in _SAVES_FILES and not is_plain((args, kwargs)):
            return recorder.trace_through(function, args, kwargs)
        return evaluate_now(recorder, function, *args, **kwargs)
    try:
        return lowering(recorder, *args, **kwargs)
    except TypeError as error:
        # Raised by this very call, so the arguments do not fit the lowering's parameters.
        if error.__traceback__ and error.__traceback__.tb_next is None:
            refuse_arguments(function, args, kwargs, error)
        raise


def with_gathered(x: Any) -> Any:
    if type(x) in (list, tuple):
        items = [with_gathered(item) for item in x]
        return x if all(map(operator.is_, items, x)) else type(x)(items)
    return x if not isinstance(x, Foreign) or (whole := x._gathered()) is None else whole


def _unwrapped(x: Any) -> Any:
    return x._unwrapped() if isinstance(x, Foreign) else x


def refuse_arguments(function: Function, args: Any, kwargs: Any, error: TypeError) -> NoReturn:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # no signature to tell a mistake from a gap of ours
        pass
    problem = str(error).rpartition("() ")[2]
    raise RefcompError(
        f"refcomp's {name_of(function)} {problem}.", "Leave that argument out."
    ) from None


def is_on_host(x: Any) -> bool:
    return x is None or isinstance(x, (HostScalar, int, float, complex, str, np.generic, enum.Enum))


def on_host(function: Function, *operands: Any) -> Any:
    """`function(*operands)` for scalars that Python has."""
    scalars = [x for x in operands if isinstance(x, HostScalar)]
    if not scalars:
        return function(*operands)
    varying = [x for x in scalars if type(x) is not HostScalar]
    return (varying or scalars)[0].compute(function, *operands)


def leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from leaves(item)
    elif isinstance(x, slice):
        yield from leaves((x.start, x.stop, x.step))
    else:
        yield x


def is_plain(tree: Any) -> bool:
    """Whether NumPy itself can be given these arguments now."""
    return all(map(_is_plain, leaves(tree)))


def _is_plain(leaf: Any) -> bool:
    if isinstance(leaf, Foreign) and not callable(leaf):
        raise leaf._not_an_array()
    if isinstance(leaf, Traced):
        return leaf.is_known()
    return leaf is None or leaf is ... or isinstance(leaf, (*_PLAIN, np.ufunc))


def needs_known_values(function: Function) -> RefcompError:
    return RefcompError(
        f"{name_of(function)} is not supported on values that are only known at run time.",
        "Call it outside the compiled function, and pass in the result.",
    )


def evaluate_now(recorder: Recorder, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Run a pure NumPy function on known arguments. Its result is a constant of the graph."""
    if function in _SAVES_FILES or not is_plain((args, kwargs)):
        raise needs_known_values(function)
    args, kwargs = concrete((args, kwargs))
    given = [(x, x.tobytes()) for x in leaves((args, kwargs)) if isinstance(x, np.ndarray)]
    result = function(*args, **kwargs)
    made = list({id(x): x for x in leaves(result) if isinstance(x, np.ndarray)}.values())
    arrays = [array for array, _ in given]
    aliases = any(np.shares_memory(x, y) for i, x in enumerate(made) for y in arrays + made[:i])
    if aliases or any(array.tobytes() != before for array, before in given):
        raise RefcompError(
            f"{name_of(function)} is not supported where it writes to an array or gives a view.",
            "Call it outside the compiled function, and pass in the result.",
        )
    return _with_constants(
        result, {id(x): constant(recorder, x) for x in made if type(x) is np.ndarray}
    )


def _with_constants(result: Any, constants: dict[int, Traced]) -> Any:
    if isinstance(result, list | tuple):
        items = [_with_constants(item, constants) for item in result]
        return getattr(type(result), "_make", type(result))(items)
    return constants.get(id(result), result)


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or ""
    prefix = module.replace("numpy", "np") + "." if module.startswith("numpy") else ""
    return prefix + str(getattr(function, "__qualname__", function.__name__))
