"""Custom ops and `debug_print`, as they are outside a compiled function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from refcomp.errors import RefcompError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class ArraySpec:
    """An array's shape and dtype. A size may be symbolic, or come from `unknown_size`."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Any, dtype: Any) -> None:
        self.shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        self.dtype = np.dtype(dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"ArraySpec({self.shape}, {self.dtype})"


@dataclass(frozen=True, eq=False)
class UnknownSize:
    min: Any
    max: Any


def unknown_size(min: Any = 0, max: Any = None) -> UnknownSize:
    """For a shape rule: a size that only the body can tell. Used twice, it is the same size."""
    return UnknownSize(min, max)


@dataclass(frozen=True, eq=False)
class Definition:
    """All that has been said about an op. A compiled function is guarded on its identity."""

    name: str
    body: Function
    signature: inspect.Signature | None  # None for those that refcomp makes
    mutates: frozenset[str]
    is_effectful: bool
    shape: Function | None = None
    vjp: Function | None = None
    vmap: Function | None = None
    is_inline: bool = False

    def bound(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], list[bool]]:
        """The arguments by position, with the defaults, and whether each may be written to."""
        assert self.signature
        given = self.signature.bind(*args, **kwargs)
        given.apply_defaults()
        flags = []
        for name, value in given.arguments.items():
            is_many = self.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            flags += [name in self.mutates] * (len(value) if is_many else 1)
        return given.args, flags


def effect(name: str, body: Function) -> Definition:
    return Definition(name, body, None, frozenset(), True)


class CustomOp:
    """A function that compiled code calls back, on real arrays. `rc.custom_op` makes one."""

    def __init__(
        self, body: Function, mutates: Iterable[str], effectful: bool, inline: bool = False
    ) -> None:
        functools.update_wrapper(self, body, updated=())
        name = getattr(body, "__name__", type(body).__name__)
        signature, written = inspect.signature(body), frozenset(mutates)
        if any(x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD) for x in signature.parameters.values()):
            raise RefcompError(
                f"The op {name} has keyword-only parameters, and its rules go by position.",
                "Make them ordinary parameters. They can still be passed by name.",
            )
        if unknown := written - signature.parameters.keys():
            raise RefcompError(
                f"The op {name} has no parameter {min(map(repr, unknown))}, which `mutates` names.",
                "Give a tuple of parameter names.",
            )
        if inline and (written or effectful):
            raise RefcompError(
                f"The op {name} is inline, so refcomp sees its writes and its effects.",
                "Leave out `mutates` and `effectful`.",
            )
        self.definition = Definition(
            name, body, signature, written, bool(effectful), is_inline=bool(inline)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.definition.body(*args, **kwargs)

    def __reduce__(self) -> str:
        """By name, as a function is."""
        return str(getattr(self, "__qualname__", self.definition.name))

    def def_shape(self, rule: F) -> F:
        """`rule(*args)`, with an `ArraySpec` for each array, gives those of the results or None."""
        self.definition = replace(self.definition, shape=rule)
        return rule

    def def_vjp(self, rule: F) -> F:
        """`rule(inputs, output, cotangent)` gives a gradient, or None, for each input."""
        self.definition = replace(self.definition, vjp=rule)
        return rule

    def def_vmap(self, rule: F) -> F:
        """`rule(in_axes, *args)` gives `(output, out_axis)`. Each of `in_axes` is 0 or None."""
        self.definition = replace(self.definition, vmap=rule)
        return rule


def custom_op(
    body: Function | None = None,
    /,
    *,
    mutates: Iterable[str] = (),
    effectful: bool = False,
    inline: bool = False,
) -> Any:
    """A decorator for a function that refcomp is not to look into.

    It may write to the arguments that `mutates` names. An `effectful` one runs exactly once for
    each time that Python would run it, in program order. An `inline` one is traced after all,
    and is only a way to give some code a gradient of its own.
    """
    names = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    if body is None:
        return functools.partial(custom_op, mutates=names, effectful=effectful, inline=inline)
    return CustomOp(body, names, effectful, inline)


def debug_print(template: str, /, *args: Any, **kwargs: Any) -> None:
    """`print(template.format(*args, **kwargs))`, on every call and in program order."""
    print(template.format(*args, **kwargs))
