"""The manual's table of NumPy's functions, from the compiler's registries.

`python -m conformance.listing docs/support.md` writes it anew.
"""

import functools
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.numpy_api.dispatch import scipy_lowerings
from refcomp.numpy_api.operators import PROPERTIES
from refcomp.numpy_api.traced import lowerings
from refcomp.numpy_api.ufuncs import UFUNCS

_HEADING = "| Family | Functions. A leading dot marks a method or an attribute. |\n|---|---|\n"
# Each family, and the modules of `refcomp.numpy_api` that hold it.
_FAMILIES = {
    "Elementwise": "ufuncs selection complex_parts",
    "Reductions": "reductions",
    "Products": "products einsum",
    "Statistics": "statistics",
    "Creation": "creation",
    "Joining": "joining",
    "Views and shapes": "views",
    "Rearranging": "rearranging",
    "Indexing": "indexing masks flat positions",
    "Sequences": "sequences",
    "Sorting and searching": "sorting",
    "Linear algebra": "linalg",
    "Fourier transforms": "fft",
    "Other library calls": "by_example",
}
_MOSTLY_FUSED: dict[Any, str] = {
    np.ufunc.reduce: "Reductions",
    np.ufunc.accumulate: "Reductions",
    np.gradient: "Sequences",
}


def _name(function: Any) -> str:
    owner = getattr(function, "__objclass__", None)
    package = getattr(function, "__module__", "").removeprefix("numpy").partition(".")[2]
    prefix = {np.ndarray: ".", np.ufunc: "ufunc."}.get(owner, f"{package}." if package else "")  # type: ignore[arg-type]
    return f"{prefix.removeprefix('lib.stride_tricks.')}{function.__name__}"


def _module(lowering: Any) -> str:
    while isinstance(lowering, functools.partial) or hasattr(lowering, "body"):
        lowering = getattr(lowering, "body", None) or lowering.func
    return str(lowering.__module__.rpartition(".")[2])


def table() -> str:
    family_of = {module: name for name, modules in _FAMILIES.items() for module in modules.split()}
    rows: dict[str, set[str]] = defaultdict(set, {name: set() for name in _FAMILIES})
    for function, lowering in lowerings.items():
        is_operator = (
            getattr(function, "__module__", "") == "_operator" or "__" in function.__name__
        )
        if not (function in UFUNCS or is_operator or function is np.generic):
            rows[_MOSTLY_FUSED.get(function) or family_of[_module(lowering)]].add(_name(function))
    rows["Attributes"] = {f".{name}" for name in (*PROPERTIES, "shape", "dtype", "ndim", "size")}
    rows["`scipy.special`"] = {"erf", *(name for name in scipy_lowerings if isinstance(name, str))}

    def cell(names: set[str]) -> str:
        return ", ".join(f"`{name}`" for name in sorted(names, key=lambda x: (x.lstrip("."), x)))

    return _HEADING + "".join(f"| {family} | {cell(names)} |\n" for family, names in rows.items())


def with_table(page: str) -> str:
    text, count = re.subn(r"\| Family \|.*?\n(?=\n)", lambda _: table(), page, flags=re.DOTALL)
    if count != 1:
        raise ValueError("the page does not have one table of families")
    return text


if __name__ == "__main__":
    (path := Path(sys.argv[1])).write_text(with_table(path.read_text()))
