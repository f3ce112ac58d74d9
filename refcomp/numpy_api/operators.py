"""Python's operators and protocols for traced arrays, and the attributes of an ndarray."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.types import Kind, is_complex
from refcomp.numpy_api import integers, messages, python_scalars
from refcomp.numpy_api.dispatch import call, is_on_host, on_host
from refcomp.numpy_api.traced import (
    Foreign,
    HostScalar,
    Traced,
    concrete,
    integer,
    new,
    operand,
    specialised,
)

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "divmod": np.divmod,
}
_OTHERS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}


def _operate(name: str, ufunc: Any, self: Traced, *operands: Any, out: Any = None) -> Any:
    for x in operands:
        if isinstance(x, Foreign):
            if x._has_operators(out is not None) or (out is None and self.kind is Kind.PYTHON):
                return NotImplemented
    if any(isinstance(x, Foreign) for x in operands):
        return call(self.recorder, ufunc, operands, {} if out is None else {"out": out})
    python_operator: Any = {"divmod": divmod, "pow": pow}.get(name) or getattr(
        operator, f"__{name}__"
    )
    if all(map(integers.is_integer, operands)):
        if (result := integers.operate(self.recorder, name, *operands)) is not NotImplemented:
            return result
    if (
        name in ("eq", "ne")
        and self.kind is Kind.PYTHON
        and any(x is None or type(x) is str for x in operands)
    ):
        return name == "ne"
    if all(map(is_on_host, operands)):
        return on_host(python_operator, *operands)
    if self.kind is not Kind.ARRAY and any(isinstance(x, list | tuple) for x in operands):
        if self.kind is Kind.PYTHON or name == "mul":  # `[0] * n` repeats a list
            return python_operator(*(concrete(x) if x is self else x for x in operands))
    traced = [operand(self.recorder, x) for x in operands]
    if traced[0].python_type is complex and traced[-1].python_type is np.float64:
        if name in ("add", "sub", "mul", "truediv", "pow"):  # it is a float, so `complex` takes it
            traced[-1] = new(traced[-1].term, kind=Kind.PYTHON)
    if all(x.kind is Kind.PYTHON for x in traced):
        return python_scalars.operate(ufunc, *traced)
    if ufunc is np.power:
        ufunc, traced = _power_shortcut(*traced)
    return call(self.recorder, ufunc, tuple(traced), {} if out is None else {"out": out})


def _power_shortcut(base: Traced, exponent: Traced) -> tuple[np.ufunc, list[Traced]]:
    """`**` is not quite np.power. The two differ for booleans, -0.0 and -inf."""
    if isinstance(exponent, HostScalar) and exponent.kind is Kind.PYTHON:
        is_int, is_array = exponent.python_type is int, base.kind is Kind.ARRAY
        if is_array and is_int and on_host(operator.eq, exponent, 2):
            if (base.miniature() ** 2).dtype == np.square(base.miniature()).dtype:
                return np.square, [base]
        if is_array and is_int and is_complex(base.dtype) and on_host(operator.eq, exponent, -1):
            return np.reciprocal, [base]
        if is_array and is_complex(base.dtype) and exponent.python_type is float:
            if on_host(operator.eq, exponent, 0.5):
                return np.sqrt, [base]
        if (
            base.dtype.kind == "f"
            and exponent.python_type is not complex
            and not is_int
            and on_host(operator.eq, exponent, 0.5)
        ):
            if is_array:
                return np.sqrt, [base]
            x = base.term
            positive = (x.call(np.isinf) | x.equals(0)).select(abs(x), x)
            return np.sqrt, [new(positive, kind=Kind.SCALAR)]
    return np.power, [base, exponent]


def _define(name: str, method: Any) -> None:
    setattr(Traced, name, method)


def _define_operator(name: str, ufunc: Any) -> None:
    def in_place(self: Traced, other: Any) -> Any:
        return _operate(
            name, ufunc, self, self, other, out=self if self.kind is Kind.ARRAY else None
        )

    _define(f"__{name}__", lambda self, *other: _operate(name, ufunc, self, self, *other))
    if name in _ARITHMETIC:
        _define(f"__r{name}__", lambda self, other: _operate(name, ufunc, self, other, self))
        _define(f"__i{name}__", in_place)


for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    _define_operator(_name, _ufunc)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    _define(function.__name__, function)
    return function


@_method
def __array_ufunc__(self: Traced, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    # A NumPy scalar on the left of a comparison arrives here as a 0-d array.
    args = tuple(x[()] if type(x) is np.ndarray and not x.shape else x for x in args)
    return call(self.recorder, function, args, kwargs)


@_method
def __array_function__(self: Traced, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return call(self.recorder, function, args, kwargs)


@_method
def __array_namespace__(self: Traced, *, api_version: str | None = None) -> Any:
    return self.recorder.namespace


@_method
def __array__(self: Traced, dtype: Any = None, copy: Any = None) -> Any:
    return np.asarray(self.concrete("a real array"), dtype)


@_method
def __len__(self: Traced) -> int:
    len(self.miniature())
    return specialised(self.recorder, self.sizes[0])


@_method
def __iter__(self: Traced) -> Iterator[Any]:
    if not self.sizes:
        iter(self.miniature())  # raises NumPy's TypeError
    return (self[i] for i in range(__len__(self)))


@_method
def __contains__(self: Traced, item: Any) -> bool:
    return bool(np.any(self == item))


@_method
def __bool__(self: Traced) -> bool:
    if isinstance(self, HostScalar):
        return bool(self.compute(bool, self))
    bool(self.miniature())
    return bool(self.concrete("the condition of a branch or a loop"))


@_method
def __hash__(self: Traced) -> int:
    hash(self.miniature())
    return hash(self.concrete("a key"))


def _define_conversion(name: str, convert: Callable[..., Any], purpose: str) -> None:
    def method(self: Traced, *args: Any) -> Any:
        if purpose != "text":
            convert(self.miniature(), *args)  # NumPy's TypeError comes before our refusal
        elif mark := messages.mark(self, lambda x: convert(x, *args)):
            return mark
        return convert(self.concrete(purpose), *args)

    _define(name, method)


_define_conversion("__index__", operator.index, "a size or a position")
_define_conversion("__int__", int, "a Python int")
_define_conversion("__float__", float, "a Python float")
_define_conversion("__complex__", complex, "a Python complex")
_define_conversion("__round__", round, "a Python number")
_define_conversion("__format__", format, "text")
_define_conversion("__str__", str, "text")
_define_conversion("__repr__", repr, "text")
_define("shape", property(lambda self: tuple(integer(self.recorder, n) for n in self.sizes)))
_define("size", property(lambda self: integer(self.recorder, self.count)))
_define("__copy__", lambda self: self.copy(order="K") if self.kind is Kind.ARRAY else self)


def item(x: Any) -> Any:
    return x.item()


def _item_at(x: Any, *at: Any) -> Any:
    if at:
        at = at[0] if isinstance(at[0], tuple) else at
        np.ones([1] * x.ndim).item(*[0] * len(at))
        x = x.ravel()[at] if len(at) == 1 else x[at]
    return python_scalars.to_python(x, item)


def _strides(x: Traced) -> tuple[Any, ...]:
    if x.sizes and not x.storage.has_sure_layout:
        raise RefcompError(
            "The strides are not known of an array that comes from a branch, a loop or a "
            "transform, or that is a part of a complex one.",
            "Take a .copy() of it first.",
        )
    return tuple(integer(x.recorder, n) for n in x.layout.byte_strides(x.dtype.itemsize))


PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: x.transpose(),
    "mT": lambda x: np.matrix_transpose(x),
    "real": lambda x: np.real(x),
    "imag": lambda x: np.imag(x),
    "device": lambda x: "cpu",  # the only one that NumPy's functions accept
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.size * x.dtype.itemsize,
    "strides": _strides,
    "item": lambda x: functools.partial(_item_at, x),
    "tolist": lambda x: (
        lambda: [row.tolist() for row in x] if x.sizes else python_scalars.to_python(x, item)
    ),
}


def attribute(x: Traced, name: str) -> Any:
    """`x.name` as the user's program sees it, with none of the tracer's own attributes."""
    if not hasattr(x.python_type, name):
        raise AttributeError(f"{x.python_type.__name__!r} object has no attribute {name!r}")
    if name in ("shape", "dtype", "ndim", "size") or name in vars(Traced) and name[:2] == "__":
        return getattr(x, name)
    if name == "__class__":
        return x.python_type
    if name == "conjugate" and x.python_type is complex:
        return lambda: python_scalars.operate(np.conjugate, x)
    if name in PROPERTIES and (x.kind is not Kind.PYTHON or name in ("real", "imag")):
        return PROPERTIES[name](x)
    if x.kind is not Kind.PYTHON and callable(method := getattr(np.ndarray, name, None)):
        return lambda *args, **kwargs: call(x.recorder, method, (x, *args), kwargs)
    if isinstance(x, HostScalar):
        return getattr(x.concrete(), name)
    raise RefcompError(
        f"The attribute .{name} of a traced {x.python_type.__name__} is not supported.",
        "Read it outside the compiled function, and pass it in.",
    )


def _missing_attribute(self: Traced, name: str) -> Any:
    if name.startswith("__") or name in Traced.__slots__:  # NumPy is looking for a protocol
        raise AttributeError(name)
    return attribute(self, name)


_define("__getattr__", _missing_attribute)
