"""Tells the calls in which a few long rows of symbolic size would leave the GPU nearly idle.

The schedule takes every symbolic size to be large, and so gives each row to one program.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from emitters.triton.sizes import extent_of
from emitters.triton.tiling import nests_of
from refcomp.schedule.program import Launch, Program, all_steps
from refcomp.shapes.affine import as_python, is_static, product, variables

# On an H100, one program takes about 10 µs for a row this long, and the card has room for 132.
_FEW_ROWS, _LONG_ROW = 128, 2**17

REMEDY = (
    f"A call with fewer than {_FEW_ROWS} rows of {_LONG_ROW:,} elements or more runs a second "
    "program, built then, that splits each row."
)


def starvation_test(program: Program) -> Callable[..., bool] | None:
    """A function of the program's inputs, if there can be such calls."""
    inputs = {x.buffer.variable: f"inputs[{k}]" for k, x in enumerate(program.inputs)}
    tests: dict[str, None] = {}
    for launch in (step for step in all_steps(program.steps) if isinstance(step, Launch)):
        grid = launch.kernel.grid
        for nest in (each for each in nests_of(launch.kernel) if each != grid):
            rows, length = (
                launch.for_host(product(map(extent_of, x))) for x in (grid, nest[len(grid) :])
            )
            if not is_static(rows) and variables(rows, length) <= inputs.keys():
                few, long = (as_python(size, inputs.__getitem__) for size in (rows, length))  # type: ignore[arg-type]
                if not isinstance(length, int) or length >= _LONG_ROW:
                    tests[f"{long} >= {_LONG_ROW} and {few} < {_FEW_ROWS}"] = None
    test: Any = eval(f"lambda *inputs: {' or '.join(tests)}", {}) if tests else None
    return test  # type: ignore[no-any-return]
