"""What the tests of the caches share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import refcomp as rc

X = np.linspace(0, 1, 12).reshape(3, 4)


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def is_hit(function=softmax, *args, **options):
    """A function that is compiled afresh knows as little as a new process."""
    compiled, args = rc.compile(function, **options), args or (X,)
    np.testing.assert_allclose(compiled(*args), function(*args), rtol=1e-6)
    assert compiled.stats.cache_hits + compiled.stats.cache_misses == 1
    return compiled.stats.cache_hits == 1


def entries(folder, pattern="*.*"):
    return sorted(Path(folder).glob(pattern))


def stages_in(trace):
    return [event["name"] for event in json.loads(Path(trace).read_text())["traceEvents"]]


# It prints its hits, and the processes that it has started.
SCRIPT = """
import sys
import numpy as np, refcomp as rc
started = []
sys.addaudithook(lambda name, given: name == "subprocess.Popen" and started.append(given[0]))
{}
def loss(w, x):
    return np.tanh(x @ w).var()
f, w, x = rc.compile(rc.value_and_grad(loss)), np.eye(3), np.arange(12.0).reshape(4, 3) / 9
assert np.isclose(f(w, x)[0], loss(w, x))
print(f.stats.cache_hits, len(started))
"""


def start(path, setup="", **environment):
    if not path.exists():
        path.write_text(SCRIPT.format(setup))
    search = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": search} | {k: str(x) for k, x in environment.items()}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, path], env=variables, stdout=pipe, stderr=pipe, text=True
    )


def outcome(process):
    """Its hits, the processes that it started, and its warnings."""
    out, err = process.communicate()
    assert process.returncode == 0, err
    return *map(int, out.split()), err.count("Warning: ")
