"""Times each program on each contender, after checking its result against NumPy's."""

import resource

import limits
import numpy as np
import pytest
from contenders import CONTENDERS
from programs import PROGRAMS, Data
from report import Timing

# Of the largest element. Wide enough for any order of summation, and too narrow for TF32.
TOLERANCES = {np.dtype("float32"): 5e-5, np.dtype("float64"): 1e-12}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def page_faults(run, calls=3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(calls):
        run()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) // calls


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_speed(benchmark, pytestconfig, record_timing, program, contender):
    scale, device = pytestconfig.getoption("scale"), pytestconfig.getoption("device")
    expected = as_tuple(program.function(np, *program.inputs(Data(scale))))
    prepared = CONTENDERS[contender](program, program.inputs(Data(scale)), device)
    for wanted, result in zip(expected, as_tuple(prepared.run()), strict=True):
        found = prepared.to_numpy(result)
        assert found.shape == wanted.shape
        # JAX's indices are 32 bits wide.
        assert found.dtype == wanted.dtype or found.dtype.kind == wanted.dtype.kind == "i"
        bound = TOLERANCES.get(wanted.dtype, 0) * abs(wanted).max()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=bound)

    benchmark.group = program.name
    benchmark(prepared.run)
    if benchmark.stats:
        timing = Timing(benchmark.stats["median"], page_faults(prepared.run))
        if contender == "refcomp" and device == "cpu":
            timing.limit = limits.least_seconds(program, program.inputs(Data(scale)), expected)
        record_timing(program.name, contender, timing)
