"""refcomp compiles NumPy code as it is, to C for the CPU and to Triton for the GPU."""

import importlib as _importlib
import typing as _typing

from refcomp.attention import BlockMask, PagedKVCache, create_block_mask, flex_attention
from refcomp.control_flow import associative_scan, check, cond, fori_loop, scan, while_loop
from refcomp.custom import ArraySpec, custom_op, debug_print, unknown_size
from refcomp.emitter import load_default as _load_default_emitter
from refcomp.errors import RefcompError, VerificationError
from refcomp.ir.graph import Graph
from refcomp.runtime.compiled import compile, trace
from refcomp.runtime.devices import DeviceArray, synchronize, to_device, to_numpy
from refcomp.runtime.transforms import (
    check_op,
    checkpoint,
    grad,
    jvp,
    on_grad,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
)
from refcomp.runtime.triton_kernel import triton_kernel
from refcomp.trees import register_pytree
from refcomp.world.faults import guard_from_the_start as _guard_from_the_start

if _typing.TYPE_CHECKING:
    from refcomp import distributed as distributed
else:

    def __getattr__(name):
        """Under `mpiexec`, `distributed` starts MPI. So it is imported when first asked for."""
        if name != "distributed":
            raise AttributeError(f"module 'refcomp' has no attribute {name!r}")
        return _importlib.import_module("refcomp.distributed")


_load_default_emitter()
_guard_from_the_start()

__version__ = "0.1.0"

__all__ = [
    "ArraySpec",
    "BlockMask",
    "DeviceArray",
    "PagedKVCache",
    "Graph",
    "RefcompError",
    "VerificationError",
    "associative_scan",
    "check",
    "check_op",
    "compile",
    "cond",
    "create_block_mask",
    "custom_op",
    "flex_attention",
    "debug_print",
    "fori_loop",
    "scan",
    "checkpoint",
    "grad",
    "jvp",
    "on_grad",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
    "register_pytree",
    "synchronize",
    "to_device",
    "to_numpy",
    "trace",
    "triton_kernel",
    "unknown_size",
]
