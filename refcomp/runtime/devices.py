"""Moving trees of arrays between the host and the GPU.

Importing this is cheap: the driver loads when the first array goes to the GPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.runtime.cuda.array import DeviceArray, adopt, download, empty, is_foreign, upload
from refcomp.runtime.cuda.memory import copy_to_device, copy_to_host, synchronize
from refcomp.trees import tree_map

__all__ = [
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


def to_device(tree: Any, device: str) -> Any:
    """The tree with its arrays on `device`, "cuda" or "cpu". Scalars and other leaves stay.

    An array that is there already is not copied, be it torch's, CuPy's or JAX's.
    """
    if device == "cuda":
        return tree_map(_on_gpu, tree)
    if device == "cpu":
        return to_numpy(tree)
    if device == "xpu":
        raise RefcompError('The device "xpu" is not supported yet.', 'Use "cuda" or "cpu".')
    raise RefcompError(
        f"There is no device called {device!r}.",
        'Use "cuda" or "cpu". CUDA_VISIBLE_DEVICES chooses among several GPUs.',
    )


def to_numpy(tree: Any) -> Any:
    """The tree with its arrays as NumPy's. This waits for the work that computes them."""
    return tree_map(_on_host, tree)


def _on_gpu(leaf: Any) -> Any:
    if isinstance(leaf, DeviceArray):
        return leaf
    if is_foreign(leaf):
        return adopt(leaf)
    leaf = _on_host(leaf)
    return upload(leaf) if isinstance(leaf, np.ndarray) else leaf


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, DeviceArray):
        return download(leaf)
    if is_foreign(leaf):
        return download(adopt(leaf))
    if hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.ndarray):
        return np.asarray(leaf)
    return leaf
