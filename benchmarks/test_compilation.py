"""How the time and the memory of a whole compilation grow with the program, and the real limits.

Each measurement is a first call in a new process, and is of CPU time. Use -s to see them.
"""

import copy
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from long_programs import KINDS, define

import refcomp as rc


def usage():
    """Seconds and peak megabytes: of this process, and of the C compiler."""
    both = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return np.array([(each.ru_utime + each.ru_stime, each.ru_maxrss / 1024) for each in both])


def require_right(kind, function, arguments, result, written):
    if kind == "gradient":  # along one direction, against a central difference
        weights, x = arguments
        ends = [function.__wrapped__([w + h for w in weights], x) for h in (1e-6, -1e-6)]
        np.testing.assert_allclose(np.sum(result), (ends[0] - ends[1]) / 2e-6, rtol=1e-5, atol=1e-6)
    elif (expected := function(*arguments)) is None:
        np.testing.assert_equal(written, arguments)
    else:
        np.testing.assert_allclose(result, expected, rtol=1e-9)


def measure(kind, ops, folder):
    lines, arguments = KINDS[kind](40)  # for the imports, and the runtime library
    rc.compile(define(folder, lines), backend="c")(*arguments)
    lines, arguments = KINDS[kind](ops)
    function, written = define(folder, lines), copy.deepcopy(arguments)
    before = usage()
    result = rc.compile(function, backend="c")(*written)
    (seconds, megabytes), (cc_seconds, _) = (after := usage()) - before
    require_right(kind, function, arguments, result, written)
    return seconds, cc_seconds, after[0, 1], after[1, 1], megabytes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ops", [1_000, 10_000])
def test_growth(kind, ops, tmp_path):
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "REFCOMP_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, __file__, kind, str(ops)], env=os.environ | variables
    )
    text = (
        "Python {:.2f} s, C {:.2f} s; peaks of {:.0f} MB and {:.0f} MB; Python's grew by {:.0f} MB"
    )
    print(f"\n{kind}, {ops:,} ops:", text.format(*json.loads(output)))


@pytest.mark.parametrize(
    ("body", "limit"),
    [("for _ in items: x = np.abs(x)", 50_000), ("for _ in items: pass", 500_000)],
)
@pytest.mark.parametrize("excess", [-10, 1])
def test_at_and_past_a_limit(body, limit, excess, tmp_path):
    lines = ["def f(x):", f"    items = [None] * {limit + excess}", f"    {body}", "    return x"]
    function, x, before = define(tmp_path, lines), np.arange(-2.0, 3), usage()
    if excess > 0:
        with pytest.raises(rc.RefcompError, match=f"{limit:,}"):
            rc.compile(function, backend="c")(x)
    else:
        np.testing.assert_equal(rc.compile(function, backend="c")(x), function(x))
    print(f"\n{limit + excess:,} turns of `{body}`: {(usage() - before)[:, 0].sum():.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), Path(name))))
