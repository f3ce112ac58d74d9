"""Times each program beside NumPy, from ten elements to a hundred million."""

import math
import statistics
import time
import timeit

import numpy as np
import pytest
from contenders import prepare_numpy, prepare_refcomp
from programs import PROGRAMS, Data

POWERS = range(1, 9)


def scale_for(program, elements):
    """A program with fixed sizes, such as the width of a head, cannot shrink all the way."""

    def count(scale):
        return program.elements(*program.inputs(Data(scale, scale)))

    dimensions = round(math.log2(count(1.0) / count(0.5)))
    return (elements / count(1.0)) ** (1 / dimensions)


def median_seconds(run):
    """Over about 0.1 s, in batches that are long enough for the clock."""
    run()
    once = timeit.timeit(run, number=1)
    if once > 0.1:
        return once
    batch = math.ceil(1e-3 / once)
    rounds = max(3, round(0.1 / (once * batch)))
    return statistics.median(timeit.repeat(run, number=batch, repeat=rounds)) / batch


@pytest.mark.parametrize("power", POWERS)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_sizes(record_size, program, power):
    scale = scale_for(program, 10**power)
    inputs = program.inputs(Data(scale, scale))
    ours, numpy = (
        prepare(program, inputs, "cpu").run for prepare in (prepare_refcomp, prepare_numpy)
    )
    if not program.updates:  # which test_speed.py checks
        found, wanted = ours(), numpy()
        assert found.shape == wanted.shape
        # NumPy's own sums down 100,000 rows are no closer than this to the true ones.
        assert (
            np.abs(np.subtract(found, wanted, dtype=np.float32)).max() <= 1e-3 * abs(wanted).max()
        )
        del found, wanted
    time.sleep(0.15)  # OpenBLAS's threads spin for about 0.1 s after a product
    record_size(program.name, power, median_seconds(ours), median_seconds(numpy))
