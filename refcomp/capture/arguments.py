"""What users pass in place of an ndarray: other libraries' tensors, and pandas' columns."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.objects import Unusable
from refcomp.capture.sources import Source
from refcomp.errors import RefcompError
from refcomp.numpy_api.traced import concrete
from refcomp.runtime.devices import is_foreign

if TYPE_CHECKING:
    from refcomp.capture.outside import Outside

_TENSORS = (("torch", "Tensor"), ("jax", "Array"))
_LABELLED = (("pandas", "Series"), ("pandas", "DataFrame"), ("pandas", "Index"))


def _is_among(value: Any, classes: Any) -> bool:
    """Of the libraries that the user has imported."""
    return isinstance(value, tuple(getattr(sys.modules.get(m), name, ()) for m, name in classes))


def is_host_tensor(value: Any) -> bool:
    return _is_among(value, _TENSORS) and not is_foreign(value)


def host_array(value: Any, name: str) -> Any:
    """The same memory, as a plain array."""
    try:
        return value.view(np.ndarray) if isinstance(value, np.ndarray) else np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise RefcompError(
            f"{name} is a {type(value).__name__} that NumPy cannot read: {error}",
            "Pass a NumPy array.",
        ) from None


def is_labelled(value: Any) -> bool:
    return _is_among(value, _LABELLED)


class Labelled(Unusable):
    """pandas aligns labels and skips NaN, so only the program itself may take out the array."""

    __slots__ = ("_outside", "_real", "_source")

    def __init__(self, outside: Outside, real: Any, source: Source) -> None:
        super().__init__(
            f"{source} is a pandas {type(real).__name__}, whose operations are not NumPy's.",
            f"Use np.asarray({source}) or {source}.to_numpy(), in the function or before the call.",
        )
        self._outside, self._real, self._source = outside, real, source

    def _lifted(self, value: Any, code: str, *parts: Any) -> Any:
        return self._outside.lift(value, self._outside.source(code, self._source, *parts))

    def _array(self) -> Any:
        return self._lifted(self._real.__array__(), "{}.__array__()")

    def _attribute(self, name: str) -> Any:
        if name == "to_numpy":
            return lambda *args, **kwargs: self._called(*concrete((args, kwargs)))
        if name in ("values", "shape", "ndim", "size", *getattr(self._real, "columns", ())):
            return self._lifted(getattr(self._real, name), "getattr({}, {})", name)
        raise self._not_an_array()

    def _called(self, args: Any, kwargs: Any) -> Any:
        return self._lifted(
            self._real.to_numpy(*args, **kwargs), "{}.to_numpy(*{}, **{})", args, kwargs
        )

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not str:
            raise self._not_an_array()
        return self._lifted(self._real[key], "{}[{}]", key)
