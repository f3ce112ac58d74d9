"""The table's collectives. In a world of one each is a copy, which a back end must still make."""

import functools
from typing import Any

from conformance import operands as data
from conformance.dtypes import KINDS, NUMBERS
from conformance.operands import MATRIX, arrays
from conformance.ops import Op
from conformance.table_transforms import closed_form
from refcomp.distributed import Sharded
from refcomp.distributed.shares import Parameter


@functools.cache
def _parameter(name: str, shape: tuple[int, ...]) -> Parameter:
    return Parameter(name, name, shape)


def sharded(x: Any, name: str) -> Sharded:
    """`fully_shard`, which cannot be called in a compiled function."""
    return Sharded(x.flatten(), _parameter(name, x.shape))


def _copying(name: str, settings: str = "") -> Op:
    code = f"a, b = rc.distributed.{name}((x.T, y + y){settings}); a, b + x"
    operands, expected = arrays(MATRIX, MATRIX, fill=data.small), "x.T.copy(), y + y + x"
    return Op(
        code, operands, dtypes=NUMBERS, quick=KINDS, name=name, expected=expected, needs_axis=True
    )


COLLECTIVES = (
    _copying("all_reduce"),
    _copying("all_gather", ", axis=1"),
    _copying("reduce_scatter", ", axis=-1"),
    _copying("broadcast"),
    closed_form(
        "w = [sharded(x, 'a'), sharded(y, 'b')]; "
        "np.array(2 * rc.grad(lambda w: np.sum(w[0] * y * w[1]))(w)[0])",
        "np.array(2 * y * y, order='C')",
        "the gradient of sharded arrays",
    ),
)
