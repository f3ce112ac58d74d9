"""NumPy's functions, methods and operators, written in primitives. One file for each family.

NumPy is not described here a second time. A lowering runs the real function on miniatures of its
arguments, and so learns the result's dtype and memory order, or meets the error NumPy would raise.
"""

from refcomp.numpy_api import (  # noqa: F401 (importing a family registers it)
    by_example,
    creation,
    einsum,
    fft,
    flat,
    indexing,
    joining,
    linalg,
    masks,
    operators,
    products,
    rearranging,
    reductions,
    selection,
    sequences,
    sorting,
    special,
    statistics,
    ufuncs,
    views,
)
