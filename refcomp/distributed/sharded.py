"""An array of which each rank holds a share. It is an ordinary array wrapper, traced as any other.

Elementwise work among such arrays and numbers is done on the shares, except in a function that is
differentiated. All else gathers the whole.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refcomp.distributed import shares
from refcomp.errors import RefcompError
from refcomp.runtime.transforms import on_grad
from refcomp.world import world

_LIKE = (np.zeros_like, np.ones_like, np.empty_like)
# With so many arguments by position.
_ELEMENTWISE = {np.clip: (1, 3), np.where: (3,), np.round: (1, 2), np.full_like: (1, 2, 3)}
_ELEMENTWISE |= {np.nan_to_num: (1,), np.copy: (1,)}
_VIEWS = (np.transpose, np.reshape, np.ravel, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims)
_VIEWS += (np.matrix_transpose, np.flip, np.split, np.array_split, np.hsplit, np.vsplit)  # type: ignore[assignment]
_VIEW_METHODS = ("transpose", "reshape", "ravel", "swapaxes", "squeeze")
_READING_METHODS = """all any argmax argmin argsort astype conj copy cumprod cumsum diagonal
    dot flatten item max mean min nonzero prod repeat round std sum take tolist trace var""".split()

Step = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a function or a method's name, and arguments


class Spread(NDArrayOperatorsMixin):
    """What a sharded array and a view of one have in common."""

    __slots__ = ()
    _is_sharded = True
    shape: tuple[int, ...]

    def _place(self) -> tuple[Sharded, tuple[Step, ...]]:
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        return self._place()[0].shard.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> Any:
        return self.dtype.itemsize

    @property
    def T(self) -> Any:
        return self._through("transpose")

    @property
    def mT(self) -> Any:
        return self._through(np.matrix_transpose)

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def clip(self, *args: Any, **kwargs: Any) -> Any:
        return np.clip(self, *args, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    def _hooked(self, hook: Any) -> Any:
        return on_grad(whole(self), hook)

    def __int__(self) -> int:
        return int(whole(self))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter([self[k] for k in range(len(self))])

    def __bool__(self) -> bool:
        return bool(whole(self))

    def __float__(self) -> float:
        return float(whole(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """A copy of the whole as it is now. It is read-only, unless a copy was asked for."""
        return np.array(whole(self), dtype) if copy else np.asarray(whole(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name in _VIEW_METHODS:
            return lambda *args, **kwargs: self._through(name, *args, **kwargs)
        if name in _READING_METHODS:
            return lambda *args, **kwargs: getattr(whole(self), name)(*whole(args), **kwargs)
        raise AttributeError(f"A sharded array has no attribute {name!r}. np.asarray gathers it.")

    def __getitem__(self, key: Any) -> Any:
        if _is_everything(key, self):
            return self
        parts = key if isinstance(key, tuple) else (key,)
        if all(
            x is None or x is Ellipsis or isinstance(x, (slice, int, np.integer)) for x in parts
        ):
            return self._through(operator.getitem, key)
        return whole(self)[whole(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Every rank must write the same. Each keeps its share of that."""
        base, steps = self._place()
        if _is_everything(key, self) and not steps:
            if shares.elementwise(_assign, [value], {}, base) is not NotImplemented:
                return
        changed = whole(base).copy()
        _applied(changed, steps)[whole(key)] = whole(value)
        base.shard[...] = shares.common_part(changed)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outs = kwargs.pop("out", ())
        if method == "__call__" and not ufunc.signature and ufunc.nout == 1:
            if "where" not in kwargs and (not outs or isinstance(outs[0], Sharded)):
                if (
                    found := shares.elementwise(ufunc, inputs, kwargs, *outs)
                ) is not NotImplemented:
                    return found
        if method == "at" and isinstance(inputs[0], Spread):
            ufunc.at(changed := whole(inputs[0]).copy(), *whole(inputs[1:]))
            inputs[0][...] = changed
            return None
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return _on_wholes(function, inputs, kwargs, outs, outs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_first = bool(args) and args[0] is self
        if is_first and function in (np.shape, np.ndim, np.size):
            return function(np.broadcast_to(False, self.shape), *args[1:], **kwargs)
        if is_first and function in _VIEWS:
            return self._through(function, *args[1:], **kwargs)
        if is_first and function is np.copyto and len(args) == 2 and not kwargs:
            self[...] = args[1]
            return None
        if (
            function in _LIKE
            and isinstance(self, Sharded)
            and len(args) == 1
            and "shape" not in kwargs
        ):
            if shares.is_differentiated():
                return function(np.empty(self.shape, self.dtype), **kwargs)
            return Sharded(function(self.shard, **kwargs), self.parameter)
        if len(args) in _ELEMENTWISE.get(function, ()) and not {"out", "copy", "shape"} & {*kwargs}:
            return _elementwise(function, args, kwargs)
        if function is np.clip and len(args) == 3 and [*kwargs] == ["out"] and is_first:
            if isinstance(kwargs["out"], Sharded):
                kwargs["out"][...] = _elementwise(function, args, {})
                return kwargs["out"]
        if not isinstance(out := kwargs.get("out"), Spread):
            return function(*whole(args), **whole(kwargs))
        return _on_wholes(function, args, kwargs, (out,), out)

    def _through(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Where NumPy gives a view, so does this. It holds nothing, and sees later writes."""
        base, steps = self._place()
        steps = (*steps, (function, args, kwargs))
        blank = np.empty(base.shape, bool)
        found = _applied(blank, steps)
        if isinstance(found, list):
            return [
                View(base, (*steps, (operator.getitem, (k,), {})), x.shape)
                for k, x in enumerate(found)
            ]
        if shares.is_view_of(found, blank):
            return View(base, steps, found.shape)
        return _applied(whole(base), steps)


class Sharded(shares.Share, Spread):
    """`shard` is this rank's stretch of the flattened array. `fully_shard` makes these."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return shares.shape_of(self)

    def _place(self) -> tuple[Sharded, tuple[Step, ...]]:
        return self, ()

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return (
            self if not copy and dtype == self.dtype else _elementwise(_cast, [self], {"to": dtype})
        )

    def copy(self) -> Any:
        return _elementwise(np.copy, [self], {})

    def _hooked(self, hook: Any) -> Any:
        """The hook is given the sum of the ranks' gradients."""

        def on_shard(g: Any) -> Any:
            result = hook(Sharded(g, self.parameter))
            if result is None or isinstance(result, Sharded):
                return None if result is None else result.shard
            return shares.common_part(np.reshape(np.asarray(result), self.shape))

        return Sharded(on_grad(self.shard, on_shard), self.parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (world().rank, world().size, self.shard, self.parameter)

    def __repr__(self) -> str:
        return f"Sharded(shape={self.shape}, dtype={self.dtype}, shard={self.shard!r})"


def _unpickled(rank: int, ranks: int, *fields: Any) -> Sharded:
    if (rank, ranks) != (world().rank, world().size):
        raise RefcompError(
            f"This is the shard of rank {rank} of {ranks}, and this process is rank "
            f"{world().rank} of {world().size}.",
            "Let each rank load its own file, or save the `unshard` of the tree.",
        )
    return Sharded(*fields)


class View(Spread):
    def __init__(self, base: Sharded, steps: tuple[Step, ...], shape: tuple[int, ...]) -> None:
        self.base, self.steps, self.shape = base, steps, shape

    def _place(self) -> tuple[Sharded, tuple[Step, ...]]:
        return self.base, self.steps

    def __repr__(self) -> str:
        return f"<a view of shape {self.shape} of {self.base!r}>"


def whole(x: Any) -> Any:
    """`x` with each sharded array in its lists, tuples and dicts gathered."""
    if isinstance(x, Spread):
        base, steps = x._place()
        return _applied(shares.gathered(base), steps)
    if type(x) is dict:
        return {key: whole(item) for key, item in x.items()}
    return type(x)([whole(item) for item in x]) if type(x) in (list, tuple) else x


def _applied(array: Any, steps: tuple[Step, ...]) -> Any:
    for function, args, kwargs in steps:
        if isinstance(function, str):
            array = getattr(array, function)(*args, **kwargs)
        else:
            array = function(array, *args, **kwargs)
    return array


def _is_everything(key: Any, x: Spread) -> bool:
    if isinstance(key, slice):
        return x.ndim > 0 and key.start is None and key.stop is None and key.step is None
    return key is Ellipsis


def _cast(x: Any, to: Any) -> Any:
    return x.astype(to)


def _assign(value: Any, out: Any) -> None:
    out[...] = value


def _elementwise(function: Any, operands: Any, settings: dict[str, Any]) -> Any:
    found = shares.elementwise(function, operands, settings)
    return function(*whole(operands), **whole(settings)) if found is NotImplemented else found


def _on_wholes(function: Any, args: Any, kwargs: Any, outs: tuple[Any, ...], out: Any) -> Any:
    """`out` is the argument of that name, and `outs` are the arrays in it."""
    if not outs:
        return function(*whole(args), **whole(kwargs))
    targets = tuple([whole(x).copy() if isinstance(x, Spread) else x for x in outs])
    settings = {name: whole(x) for name, x in kwargs.items() if name != "out"}
    results = function(*whole(args), **settings, out=targets if out is outs else targets[0])
    for given, target in zip(outs, targets):
        if isinstance(given, Spread):
            given[...] = target
    if len(outs) == 1:
        return outs[0]
    return tuple([y if x is None else x for x, y in zip(outs, results)])
