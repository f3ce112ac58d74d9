"""Hands a graph to an emitter. One that knows only real numbers is given complex ones as those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refcomp.emitter import Emitter, Executable, Module, Options
from refcomp.errors import UnsupportedError
from refcomp.ir.graph import Graph, Value
from refcomp.ir.types import Kind, complex_of, is_complex, part_of
from refcomp.ir.verifier import verify
from refcomp.passes.complex_packing import complex_array, packed_array
from refcomp.passes.simplify import simplify
from refcomp.passes.split_complex import has_complex, split_complex


def emit(emitter: Emitter, graph: Graph, options: Options) -> Module:
    if getattr(emitter, "COMPLEX", False) or not has_complex(graph):
        return _emit(emitter, graph, options)
    verify(split := simplify(split_complex(graph)))
    module, ends = _emit(emitter, split, options), (graph.inputs, graph.outputs)
    load, timed = module.load, module.load_timed
    return replace(
        module,
        load=lambda: _with_complex(load(), *ends),
        load_timed=timed and (lambda clocks: _with_complex(timed(clocks), *ends)),
        stages={"real": split, **module.stages},
    )


def restore(
    emitter: Any, recipe: object, inputs: Sequence[Value], outputs: Sequence[Value]
) -> Executable:
    executable: Executable = emitter.restore(recipe)
    is_native = getattr(emitter, "COMPLEX", False)
    return executable if is_native else _with_complex(executable, inputs, outputs)


def _with_complex(
    real: Executable, inputs: Sequence[Value], outputs: Sequence[Value]
) -> Executable:
    taken = {k: x.type.kind is Kind.ARRAY for k, x in enumerate(inputs) if is_complex(x.dtype)}
    given = [is_complex(x.dtype) for x in outputs]

    def run(*arguments: Any) -> list[Any]:
        parts = list(arguments)
        for k, is_array in taken.items():
            parts[k] = _packed(arguments[k]) if is_array else arguments[k].real
            parts += [] if is_array else [arguments[k].imag]
        return [_complex(x) if flag else x for x, flag in zip(real.run(*parts), given)]

    return replace(real, run=run) if taken or any(given) else real


def _packed(z: Any) -> Any:
    if isinstance(z, np.ndarray):
        return packed_array(z)
    packed = z.restride(0, (*z.shape, 2), (*z.strides, z.itemsize // 2))
    packed.dtype = part_of(z.dtype)
    return packed


def _complex(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return complex_array(x)
    x.dtype, x.shape, x.strides = complex_of(x.dtype), x.shape[:-1], x.strides[:-1]  # it is new
    return x


def _emit(emitter: Emitter, graph: Graph, options: Options) -> Module:
    # The tracer refuses most of this itself, but not a scan, or what a transform adds.
    for node in () if getattr(emitter, "DYNAMIC", False) else graph.nodes:
        if node.op.subgraphs or node.variables:
            raise UnsupportedError(
                f"It lacks branches, loops and symbolic sizes, which {node.op.name} needs.",
                "Use backend='auto'.",
                node.location,
            )
    return emitter.emit(graph, options)
