"""Moving trees of arrays between the host and the GPU.

Importing this is cheap: the driver loads when the first array goes to the GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.runtime.cuda import memory as cuda_memory
from refcomp.runtime.cuda.array import DeviceArray, adopt, download, empty, is_foreign, upload
from refcomp.runtime.cuda.memory import copy_to_device, copy_to_host
from refcomp.runtime.xpu import memory as xpu_memory
from refcomp.runtime.xpu.array import XpuArray
from refcomp.trees import closed, is_sharded, opened, tree_map

__all__ = [
    "ARRAY_CLASSES",
    "DeviceArray",
    "adopt",
    "copy_to_device",
    "copy_to_host",
    "download",
    "empty",
    "is_foreign",
    "synchronize",
    "to_device",
    "to_numpy",
    "upload",
]

ARRAY_CLASSES = {kind.device: kind for kind in (DeviceArray, XpuArray)}


def to_device(tree: Any, device: str) -> Any:
    """The tree with its arrays on `device`: "cuda", "xpu" or "cpu". Other leaves stay.

    An array that is there already is not copied; on CUDA, be it torch's, CuPy's or JAX's.
    """
    if isinstance(device, str) and device in ARRAY_CLASSES:
        return _moved(functools.partial(_on_device, ARRAY_CLASSES[device]), tree)
    if device == "cpu":
        return to_numpy(tree)
    raise RefcompError(
        f"There is no device called {device!r}.",
        'Use "cuda", "xpu" or "cpu". CUDA_VISIBLE_DEVICES chooses among several GPUs.',
    )


def to_numpy(tree: Any) -> Any:
    """The tree with its arrays as NumPy's. This waits for the work that computes them."""
    return _moved(_on_host, tree)


def synchronize() -> None:
    """Wait for all the work that refcomp has queued on any device."""
    cuda_memory.synchronize()
    xpu_memory.synchronize()


def _moved(move: Callable[[Any], Any], tree: Any) -> Any:
    def moved(x: Any) -> Any:
        if is_sharded(type(x)) and (found := opened(x)):
            return closed(found[0], _moved(move, found[1]), found[2])
        return move(x)

    return tree_map(moved, tree)


def _on_device(kind: type[DeviceArray], leaf: Any) -> Any:
    if type(leaf) is kind:
        return leaf
    if kind is DeviceArray and is_foreign(leaf):
        return adopt(leaf)
    leaf = _on_host(leaf)
    return upload(leaf, kind) if isinstance(leaf, np.ndarray) else leaf


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, DeviceArray):
        return download(leaf)
    if is_foreign(leaf):
        return download(adopt(leaf))
    if hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.ndarray | np.generic):
        return np.asarray(leaf)
    return leaf
