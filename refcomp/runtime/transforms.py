"""`rc.grad`, `rc.vmap` and their kin. Outside a compiled function, each compiles its own."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refcomp.capture.capture import call_first
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.capture.objects import Transformation
from refcomp.capture.pullbacks import Pullback
from refcomp.custom import CustomOp
from refcomp.emitter import Options
from refcomp.errors import RefcompError
from refcomp.runtime.compiled import BoundCompiled, Compiled, Stats
from refcomp.runtime.explain import Explanation

if TYPE_CHECKING:
    from refcomp.runtime.profile import Profile

Function = Callable[..., Any]

# For each code object, a compiled function for each chain of transforms. It is passed the function
# itself, so that a new closure over the same code compiles nothing.
_implicit: dict[Any, dict[Any, Compiled[..., Any]]] = {}


class Transformed(Transformation):
    def __init__(self, rule: str, function: Function, *settings: Any) -> None:
        if not callable(function):
            raise TypeError(f"rc.{rule} needs a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.rule, self.settings = rule, settings

    @functools.cached_property
    def _compiled(self) -> Compiled[..., Any]:
        """A compiled function lends its options, and keeps its own transforms."""
        chain: list[Any] = []
        inner: Any = self
        while link := next((name for cls, name in _LINKS if isinstance(inner, cls)), None):
            is_ours = isinstance(inner, Transformed)
            chain.append((inner.rule, repr(inner.settings)) if is_ours else type(inner))
            inner = getattr(inner, link)
        is_compiled = isinstance(inner, Compiled)
        table = (
            inner.derived
            if is_compiled
            else _implicit.setdefault(getattr(inner, "__code__", type(inner)), {})
        )
        if (key := tuple(chain)) not in table:
            table[key] = inner.like(call_first) if is_compiled else _plain()
        compiled: Compiled[..., Any] = table[key]
        return compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.rule == "checkpoint":
            return self.__wrapped__(*args, **kwargs)
        return self._compiled(self, *args, **kwargs)

    @property
    def stats(self) -> Stats:
        stats: Stats = self._compiled.stats
        return stats

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        explanation: Explanation = self._compiled.explain(self, *args, **kwargs)
        return explanation

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        profile: Profile = self._compiled.profile(self, *args, **kwargs)
        return profile

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return Transformed, (self.rule, self.__wrapped__, *self.settings)


_LINKS = [
    (Transformed, "__wrapped__"),
    (functools.partial, "func"),
    (types.MethodType, "__func__"),
    (BoundCompiled, "__func__"),
]


def _plain() -> Compiled[..., Any]:
    return Compiled(call_first, "auto", Options(), is_implicit=True)


def implicitly_compiled(
    function: Function, *others: Any, backend: str = "auto"
) -> Compiled[..., Any]:
    """For a function that has no plain form. There is one for each code of the `others`."""
    table = _implicit.setdefault(function, {})
    if (key := tuple(getattr(x, "__code__", type(x)) for x in others)) not in table:
        table[key] = Compiled(function, backend, Options(), is_implicit=True)
    return table[key]


class CompiledPullback(Pullback):
    def __call__(self, cotangent: Any, /) -> Any:
        program = self.program
        if program.compiled is None:
            program.compiled = _plain()
        return program.compiled(self, cotangent)


Pullback.concrete = CompiledPullback


def _argnums(argnums: Any) -> Any:
    try:
        return (
            tuple(map(operator.index, argnums))
            if isinstance(argnums, tuple | list)
            else operator.index(argnums)
        )
    except TypeError:
        raise RefcompError(f"argnums is {argnums!r}.", "Give an int, or a tuple of ints.") from None


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Transformed:
    """The function that gives the gradient of `fn`'s scalar result, as a tree like the argument's.

    With a tuple of `argnums`, it gives a tuple. With `has_aux`, `fn` returns `(value, aux)`, and
    this `(gradient, aux)`.
    """
    return Transformed("grad", fn, _argnums(argnums), bool(has_aux), False)


def value_and_grad(
    fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Transformed:
    """Like `grad`, for a function that gives `(fn's result, gradient)`."""
    return Transformed("grad", fn, _argnums(argnums), bool(has_aux), True)


def vjp(fn: Function, *primals: Any) -> tuple[Any, Any]:
    """`fn(*primals)`, and a pullback from a cotangent of that to a gradient for each primal.

    The pullback holds the primals, and the arrays that `fn` closes over, by reference: do not
    change them before it is called. Its `saved_bytes` is what else it holds.
    """
    transformed = Transformed("vjp", fn)
    result, pullback = transformed(*primals)
    if pullback.program.compiled is None:
        pullback.program.compiled = transformed._compiled.like(call_first, bool(pullback.sizes))
    return result, pullback


def jvp(fn: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and its derivative in the direction `tangents`."""
    return Transformed("jvp", fn)(primals, tangents)  # type: ignore[no-any-return]


def vmap(fn: Function, in_axes: Any = 0, out_axes: Any = 0) -> Transformed:
    """`fn` for each example along `in_axes` of the arguments, stacked along `out_axes`.

    Each is an int, None for what has no such axis, or a tuple or other tree of those.
    """
    return Transformed("vmap", fn, in_axes, out_axes)


def checkpoint(fn: Function) -> Transformed:
    """`fn`, whose intermediate values the backward pass computes again rather than saves."""
    return Transformed("checkpoint", fn)


def stop_gradient(x: Any) -> Any:
    """The tree `x`, as a constant to every derivative."""
    return x


def on_grad(x: Any, hook: Function) -> Any:
    """`x`. In the backward pass `hook(g)` is given its gradient, and returns a new one or None."""
    return x


# Inside a compiled function, the same on stand-ins.
INTRINSICS.update(
    {
        grad: lambda t, fn, argnums=0, has_aux=False: t.transformed(
            "grad", fn, (_argnums(argnums), has_aux, False)
        ),
        value_and_grad: lambda t, fn, argnums=0, has_aux=False: t.transformed(
            "grad", fn, (_argnums(argnums), has_aux, True)
        ),
        vjp: lambda t, fn, *primals: t.transformed("vjp", fn, ())(*primals),
        jvp: lambda t, fn, primals, tangents: t.transformed("jvp", fn, ())(primals, tangents),
        vmap: lambda t, fn, in_axes=0, out_axes=0: t.transformed("vmap", fn, (in_axes, out_axes)),
        checkpoint: lambda t, fn: t.transformed("checkpoint", fn, ()),
        stop_gradient: lambda t, x: t.transformed("stop_gradient", None, ())(x),
        on_grad: lambda t, x, hook: t.transformed("on_grad", hook, ())(x),
    }
)


def check_op(op: CustomOp, /, *args: Any, **kwargs: Any) -> None:
    """Raise unless the op's declarations and rules agree with its body, on copies of these."""
    from refcomp.verify.custom import check

    check(op, args, kwargs)
