"""A long-lived process that calls from many threads, and forks."""

import ctypes
import json
from pathlib import Path

import pytest

# A leak of the smallest block in one call of every ten would exceed one of the first two.
MOST_GROWTH = {
    "malloc bytes": 128 << 10,
    "Python blocks": 1_000,
    "resident bytes": 32 << 20,
    "threads": 0,
    "files": 0,
}


def leaks(growth):
    return {name: amount for name, amount in growth.items() if amount > MOST_GROWTH[name]}


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_100_000_calls_from_8_threads_with_forks_are_right_and_leak_nothing(run_python):
    script = Path(__file__).with_name("soak.py").read_text()
    # NumPy's own BLAS stops its threads for a fork, so their number would vary.
    report = json.loads(run_python(script, REFCOMP_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1"))
    print(report)
    assert not leaks(report["sound"])
    assert "malloc bytes" in leaks(report["leaky"])
