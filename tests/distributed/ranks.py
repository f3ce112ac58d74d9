"""For tests that hold in a world of any size. `test_jobs.py` runs them again under mpiexec."""

import numpy as np

from refcomp import distributed as dist
from refcomp.ir import ops
from refcomp.ir.graph import all_nodes

RANK, SIZE = dist.rank(), dist.world_size()


def of_rank(rank, shape, dtype=float):
    """Any rank can make any other's data, and so the expected result."""
    random = np.random.default_rng([rank, *shape])
    parts = random.integers(-4, 5, (2, *shape))
    if np.dtype(dtype).kind == "c":
        return (parts[0] + 1j * parts[1]).astype(dtype)
    return random.normal(size=shape) if dtype is float else np.asarray(parts[0]).astype(dtype)


def of_all(shape, dtype=float):
    return np.stack([of_rank(rank, shape, dtype) for rank in range(SIZE)])


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


def collectives(graph):
    found = (node.op for node in all_nodes(graph.nodes) if isinstance(node.op, ops.Collective))
    return [(op.name, op.label, op.names) for op in found]
