"""What to do in place of the functions that would see through a stand-in, such as `isinstance`."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp import control_flow, custom, trees
from refcomp.capture import assignment, higher_order, parts, prints, scans
from refcomp.capture.branches import branch
from refcomp.capture.objects import MISSING, Function, Handle, Instance, Method, Super, unwrapped
from refcomp.capture.state import State
from refcomp.capture.statements import Closure
from refcomp.errors import RefcompError
from refcomp.numpy_api import dispatch, integers
from refcomp.numpy_api.python_scalars import negation, to_complex, to_python, truth
from refcomp.numpy_api.traced import HostScalar, Traced, concrete, integer, size_of
from refcomp.shapes.affine import maximum, minimum
from refcomp.trees import is_namedtuple

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

INTRINSICS: dict[Any, Callable[..., Any]] = {}  # each takes the tracer, and then the arguments


def _intrinsic(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        INTRINSICS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


INTRINSICS[type] = lambda tracer, x: tracer.handle(tracer.type_of(x))
INTRINSICS[isinstance] = lambda tracer, x, cls: issubclass(tracer.type_of(x), _classes(cls))
INTRINSICS[issubclass] = lambda tracer, x, cls: issubclass(unwrapped(x), _classes(cls))
INTRINSICS[callable] = lambda tracer, x: "__call__" in dir(tracer.type_of(x))
INTRINSICS[vars] = lambda tracer, x: tracer.attribute(x, "__dict__")
INTRINSICS[operator.is_] = lambda tracer, a, b: tracer.is_same(a, b)
INTRINSICS[operator.attrgetter] = lambda tracer, path: (
    lambda x: functools.reduce(tracer.attribute, path.split("."), x)
)
INTRINSICS[np.ndindex] = lambda tracer, *sizes: itertools.product(
    *map(range, dispatch.leaves(sizes))
)
INTRINSICS[setattr] = assignment.set_attribute
INTRINSICS[delattr] = lambda tracer, x, name: tracer.set_attribute(x, name, MISSING)
INTRINSICS[object.__setattr__] = functools.partial(assignment.set_attribute, raw=True)
INTRINSICS[object.__delattr__] = lambda tracer, x, name: tracer.set_attribute(
    x, name, MISSING, True
)
INTRINSICS[object.__init__] = lambda tracer, instance: None
INTRINSICS[super] = lambda tracer, cls, x: Super(tracer, _after=unwrapped(cls), _instance=x)
INTRINSICS[functools.wraps] = lambda tracer, wrapped: Method(lambda wrapper: wrapper)
INTRINSICS[bool] = lambda tracer, x=False: truth(x)
INTRINSICS[print] = prints.print_
INTRINSICS[custom.debug_print] = prints.debug_print
INTRINSICS[control_flow.cond] = higher_order.cond
INTRINSICS[control_flow.while_loop] = higher_order.while_loop
INTRINSICS[control_flow.fori_loop] = higher_order.fori_loop
INTRINSICS[control_flow.check] = higher_order.check
INTRINSICS[control_flow.scan] = scans.scan
INTRINSICS[control_flow.associative_scan] = scans.associative_scan


@_intrinsic(len)
def _len(tracer: Tracer, x: Any, /) -> Any:
    if isinstance(x, Instance) and isinstance(x._real, list | dict | collections.deque):
        return tracer.call_special(x, "__len__")  # which may be symbolic
    return integer(tracer.recorder, x.sizes[0]) if isinstance(x, Traced) and x.sizes else len(x)


def _extreme(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """min() and max(), which keep the earlier of two unless the later one is beyond it."""
    if kwargs or not args:
        return function(*args, **kwargs)
    items = list(args[0]) if len(args) == 1 else list(args)
    if not any(isinstance(x, Traced) and type(x) is not HostScalar for x in items):
        return function(items)
    if all(integers.is_integer(x) and tracer.type_of(x) is int for x in items):
        sizes = map(size_of, items)
        return integer(
            tracer.recorder, functools.reduce(minimum if function is min else maximum, sizes)
        )

    def better(best: Any, x: Any) -> Any:
        return branch(
            tracer, [], truth(x < best if function is min else x > best), lambda: x, lambda: best
        )

    return functools.reduce(better, items)


def _any_or_all(function: Any, tracer: Tracer, items: Any, /) -> Any:
    if isinstance(items, Traced) and items.ndim == 1:
        return truth(getattr(np, function.__name__)(items))
    rest, flip, is_spent = iter(items), negation if function is any else truth, False

    def goes_on() -> Any:
        nonlocal is_spent
        is_spent = (item := next(rest, MISSING)) is MISSING
        return is_spent or flip(truth(item))

    so_far: Any = True
    while so_far is not False and not is_spent:
        if so_far is not True and rest is items:  # where it has stopped is not known
            State(tracer, tracer.held).hide_iterators()
        so_far = truth(branch(tracer, tracer.held, so_far, goes_on, lambda: False))
    return flip(so_far)


INTRINSICS.update({f: functools.partial(_extreme, f) for f in (min, max)})
INTRINSICS.update({f: functools.partial(_any_or_all, f) for f in (any, all)})


def _classes(classes: Any) -> Any:
    given = dispatch.leaves(unwrapped(classes))
    if any(isinstance(cls, Instance) or getattr(cls, "_is_protocol", False) for cls in given):
        raise RefcompError("isinstance() needs plain classes here.", "Name the classes themselves.")
    return unwrapped(classes)


@_intrinsic(getattr)
def _getattr(tracer: Tracer, owner: Any, name: str, *default: Any) -> Any:
    try:
        return tracer.attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@_intrinsic(hasattr)
def _hasattr(tracer: Tracer, owner: Any, name: str) -> bool:
    if isinstance(owner, Traced):
        return hasattr(owner.python_type, name)
    return _getattr(tracer, owner, name, MISSING) is not MISSING


def _convert(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """float(), int() and round()."""
    if kwargs or not args or not isinstance(args[0], Traced):
        return function(*args, **kwargs)
    if all(map(dispatch.is_on_host, args)):
        return dispatch.on_host(function, *args)
    return to_python(args[0], function) if len(args) == 1 else function(*args)


INTRINSICS.update({f: functools.partial(_convert, f) for f in (float, int, round)})


@_intrinsic(complex)
def _complex(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(map(dispatch.is_on_host, args)):
        return to_complex(tracer.recorder, *args, **kwargs)
    return dispatch.on_host(complex, *args)


@_intrinsic(sum)
def _sum(tracer: Tracer, items: Any, /, start: Any = 0) -> Any:
    """Python may sum its own floats with compensation, so leave those to it."""
    numbers, items = [start], iter(items)
    for item in items:
        if not (dispatch.is_on_host(item) and dispatch.is_on_host(start)):
            first = dispatch.on_host(sum_of, *numbers) if len(numbers) > 1 else start
            return sum(items, first + item)
        numbers.append(item)
    return dispatch.on_host(sum_of, *numbers)


def sum_of(start: Any, *items: Any) -> Any:
    return sum(items, start)


def _copied(
    tracer: Tracer, x: Any, copy_part: Callable[[Any], Any], remember: Callable[[Any], Any]
) -> Any:
    cls, x = tracer.type_of(x), tracer.containers.whole(x)
    if isinstance(x, Traced):
        return copy.copy(x)
    if cls in (list, tuple, set):
        return cls(map(copy_part, x))
    if cls in (dict, collections.OrderedDict):
        return cls({key: copy_part(item) for key, item in x.items()})
    if is_namedtuple(cls):
        return x._make(map(copy_part, x))
    if isinstance(x, Method) and type(x.__func__) is not Method:
        return Method(x.__func__, *map(copy_part, x._first))
    if dispatch.is_on_host(x) or isinstance(x, _NEVER_COPIED):
        return x
    own = {name for base in cls.__mro__[:-1] for name in vars(base)}
    is_plain = own.isdisjoint(_COPYING_HOOKS) or cls is types.SimpleNamespace
    if not (isinstance(x, Instance) and is_plain):
        raise RefcompError(f"A {cls.__name__} cannot be copied here.", "Copy it outside.")
    result = Instance(tracer, cls)
    remember(result)  # first, since its methods may be among its attributes
    result._fields.update({k: copy_part(v) for k, v in tracer.attribute(x, "__dict__").items()})
    return result


_NEVER_COPIED = (bytes, range, type, np.dtype, Handle, Function, Closure)
_COPYING_HOOKS = {"__copy__", "__deepcopy__", "__reduce__", "__getstate__", "__new__", "__slots__"}
INTRINSICS[copy.copy] = lambda tracer, x: _copied(tracer, x, lambda part: part, lambda _: None)


@_intrinsic(copy.deepcopy)
def _deepcopy(tracer: Tracer, x: Any) -> Any:
    copies: dict[int, tuple[Any, Any]] = {}

    def deep(part: Any) -> Any:
        if (key := tracer.outside.hash_of(part)) not in copies:
            twin = _copied(tracer, part, deep, lambda early: copies.update({key: (part, early)}))
            copies[key] = (part, twin)
        return copies[key][1]

    return deep(x)


@_intrinsic(trees.tree_map)
def _tree_map(tracer: Tracer, function: Any, tree: Any, *others: Any) -> Any:
    is_leaf = tree is None or trees.is_sharded(tracer.type_of(tree))
    if is_leaf or (found := parts.opened(tracer, tree)) is None:
        return tracer.call(function, (tree, *others), {})
    beside = [(parts.opened(tracer, other) or (None, {}))[1] for other in others]
    if any(each.keys() != found[1].keys() for each in beside):
        raise ValueError("the trees do not have the same structure")
    new = {k: _tree_map(tracer, function, x, *(y[k] for y in beside)) for k, x in found[1].items()}
    return parts.closed(tracer, found[0], new, found[2])


@_intrinsic(trees.tree_leaves)
def _tree_leaves(tracer: Tracer, tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _tree_map(tracer, lambda x: leaves.append(x) or x, tree)  # type: ignore[func-returns-value]
    return leaves


@_intrinsic(dataclasses.replace)
def _replace(tracer: Tracer, instance: Any, /, **changes: Any) -> Any:
    cls = tracer.type_of(instance)
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    kept = {name: tracer.attribute(instance, name) for name in names if name not in changes}
    return tracer.call(tracer.handle(cls), (), kept | changes)


@_intrinsic(np.errstate)
def _errstate(tracer: Tracer, **modes: Any) -> Any:
    if not np.errstate(**concrete(modes))(ignores_float_errors)():
        raise floating_point_errors()
    return contextlib.nullcontext()


def ignores_float_errors() -> bool:
    return set(np.geterr().values()) <= {"ignore", "warn", "print"}


def floating_point_errors() -> RefcompError:
    return RefcompError(
        "np.errstate or np.seterr asks to act on floating-point errors, which compiled code "
        "does not detect.",
        "Call it under np.errstate(all='ignore'), and test the result with np.isfinite.",
    )
