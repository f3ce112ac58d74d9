"""Random numbers. NumPy itself draws them, on each call and in program order.

Where a gradient may run the code a second time, a draw is instead a pure function of a copy of the
generator's state, and an effect of its own passes the new state on to the generator.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import pickle
import sys
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import distributions
from refcomp.capture.callouts import call_python, snapshot
from refcomp.capture.inputs import ScalarInput
from refcomp.capture.objects import Instance
from refcomp.capture.sources import listed
from refcomp.custom import ArraySpec, effect
from refcomp.errors import RefcompError
from refcomp.ir.types import Array
from refcomp.numpy_api.traced import concrete
from refcomp.trees import tree_leaves

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_MAKERS = "default_rng Generator RandomState PCG64 PCG64DXSM MT19937 Philox SFC64 SeedSequence"
_PASSED_ON = {"seed": "seed", "ranf": "random_sample", "sample": "random_sample"}
_SPARE_BYTES = 128  # the ints in a state have no fixed length


def generator_classes() -> tuple[type, ...]:
    """NumPy imports its random module only when that is first used."""
    random = sys.modules.get("numpy.random")
    return (random.Generator, random.RandomState) if random else ()


def is_function(x: Any) -> bool:
    """Whether it makes a generator, or passes the call on to NumPy's own."""
    name = getattr(x, "__name__", None) if generator_classes() and callable(x) else None
    return name in (*_PASSED_ON, *_MAKERS.split()) and getattr(np.random, name) is x


def call(tracer: Tracer, function: Any, args: Any, kwargs: Any) -> Any:
    if function.__name__ in _PASSED_ON:
        whole = tracer.attribute(tracer.handle(np.random.mtrand), "_rand")
        return method(whole, _PASSED_ON[function.__name__])(*args, **kwargs)
    if tracer.changes.barred or any(region.is_loop for region in tracer.recorder.regions):
        raise RefcompError(
            "A generator cannot be made in a loop that stays one, in rc.vmap, or in a rule.",
            "Make it beforehand.",
        )
    given = [_seed(tracer, x) for x in (*args, *kwargs.values())]
    make = functools.partial(_made, function, list(kwargs))
    try:
        example = make(*(x for x, _ in given))
    except Exception:
        concrete([x for x in (*args, *kwargs.values()) if isinstance(x, ScalarInput)])
        raise
    source = listed("{}(*)", [make, *(x for _, x in given)], f"{function.__name__}(...)")
    return tracer.outside.lift(example, source)


def _made(function: Any, names: list[str], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:])))


def _seed(tracer: Tracer, x: Any) -> tuple[Any, Any]:
    """Its value now, and its source."""
    if isinstance(x, ScalarInput):
        return x.example, x.source
    if isinstance(x, Instance) and x._source:
        return x._real, x._source
    if type(x) in (list, tuple):
        parts = [_seed(tracer, item) for item in x]
        return [value for value, _ in parts], listed("[*]", [source for _, source in parts])
    return concrete(x), concrete(x)


class Lease:
    """Lets a call find an object by a number, for as long as the call's entry holds the lease."""

    __slots__ = ("__weakref__", "held", "number")
    _numbers = itertools.count()
    _all: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()

    def __init__(self, held: Any) -> None:
        self.held, self.number = held, next(self._numbers)
        self._all[self.number] = self

    @classmethod
    def find(cls, number: int) -> Any:
        if (lease := cls._all.get(number)) is None:
            raise RefcompError(
                "A pullback cannot draw from the generator of a call that has ended.",
                "Draw in the forward pass, or call the pullback in the same compiled function.",
            )
        return lease.held


def method(generator: Instance, name: str) -> Any:
    getattr(generator._class, name)
    if name not in distributions.NAMES:
        raise RefcompError(
            f"The .{name} of a {generator._class.__name__} cannot be used in a compiled function.",
            "Use it before the call.",
        )
    return functools.partial(_draw, generator, name)


def _draw(generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    tracer, cls, outside = generator._tracer, generator._class, generator._tracer.outside
    bound = inspect.signature(getattr(cls, name)).bind(None, *args, **kwargs)
    given = {
        key: x for key, x in list(bound.arguments.items())[1:] if x is not None or key == "seed"
    }
    result = distributions.result_of(tracer.recorder, cls, name, given)
    lease = outside.source("{}({})", Lease, generator._source)
    number = outside.lift(0, outside.attribute(lease, "number"), varies=True)
    run = functools.partial(_run, name, list(given))
    flags = [key == result.written for key in given]
    definition = replace(effect(name, run), shape=lambda *_: result.spec)
    if (state := _state_to_draw_from(generator, number)) is None:
        by_number = replace(definition, body=lambda k, *values: run(Lease.find(k), *values))
        drawn = call_python(tracer, by_number, [number, *given.values()], [False, *flags])
    else:
        before, pure = snapshot(state), functools.partial(_redraw, run)
        definition = replace(definition, body=pure, is_effectful=False)
        drawn = call_python(tracer, definition, [state, *given.values()], [True, *flags])
        call_python(tracer, effect(name, _pass_on), [number, before, state])
    return result.finish(drawn)


def _run(name: str, keys: list[str], generator: Any, *values: Any) -> Any:
    function, given = getattr(generator, name), dict(zip(keys, values))
    result = function(*given.pop("args", ()), **given)
    return None if "out" in given else result


def _state_to_draw_from(generator: Any, number: Any) -> Any:
    """An array that is filled ahead of the outermost block that a gradient may repeat, or None."""
    tracer, regions = generator._tracer, generator._tracer.recorder.regions
    first = regions.index(tracer.differentiating[0]) if tracer.differentiating else len(regions)
    repeated = (x for x in regions[first:] if x.is_checkpoint or not x.is_inlined)
    if (region := next(repeated, None)) is None:
        return None
    if (key := (Lease, generator._source)) not in region.memo:
        kind = tracer.outside.source("type({}._bit_generator)", generator._source)
        tracer.outside.guard("{} is {}", kind, type(generator._real._bit_generator))
        size = len(_pickled(generator._real)) + _SPARE_BYTES
        taking = effect("generator_state", lambda k: _packed(Lease.find(k), size))
        with tracer.recorder.before_region(regions.index(region)):
            definition = replace(taking, shape=lambda _: ArraySpec(size, np.uint8))
            region.memo[key] = call_python(tracer, definition, [number])
    return region.memo[key]


def _state_of(generator: Any) -> Any:
    is_new = isinstance(generator, np.random.Generator)
    return generator.bit_generator.state if is_new else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _pickled(generator: Any) -> bytes:
    return pickle.dumps((type(generator), type(generator._bit_generator), _state_of(generator)))


def _packed(generator: Any, size: int) -> Array:
    return np.frombuffer(_pickled(generator).ljust(size, b"\0"), np.uint8).copy()


def _redraw(run: Any, packed: Array, *values: Any) -> Any:
    cls, source, state = pickle.loads(packed.tobytes())
    _set_state(twin := cls(source(0)), state)
    result = run(twin, *values)
    packed[:] = _packed(twin, len(packed))
    return result


def _pass_on(number: int, before: Array, after: Array) -> None:
    generator = Lease.find(number)
    if _flat(_state_of(generator)) != _flat(pickle.loads(before.tobytes())[2]):
        raise RefcompError(
            "Something else has drawn from this generator inside code that a gradient repeats.",
            "Give that a generator of its own.",
        )
    _set_state(generator, pickle.loads(after.tobytes())[2])


def _flat(state: Any) -> list[Any]:
    return [x.tobytes() if isinstance(x, np.ndarray) else x for x in tree_leaves(state)]
