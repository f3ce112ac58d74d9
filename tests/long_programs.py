"""Programs of any length, written out so that no loop can be kept, and a way to import them."""

import importlib.util

import numpy as np


def define(folder, lines):
    """The function `f` of a new module with these lines."""
    path = folder / f"program{len(list(folder.glob('program*.py')))}.py"
    path.write_text("\n".join(["import numpy as np", "import refcomp as rc", *lines, ""]))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.f


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def chain(ops):
    """Each line uses the one before, and no two are alike."""
    body = [f"    x = np.abs(x * {0.5 + k / ops / 4} - y) + {k / ops}" for k in range(ops // 4)]
    return ["def f(x, y):", *body, "    return x"], (normal(1000), normal(1000)[::-1].copy())


def independent(ops):
    """A kernel for each argument, and no two alike."""
    body = [
        f"    out.append(np.abs(np.abs(xs[{k}] * {k + 2} - 1) * 0.5 - xs[{k}] * 3 + 2).max() + 1)"
        for k in range(ops // 10)
    ]
    arrays = [normal(8 + k) for k in range(ops // 10)]
    return ["def f(xs):", "    out = []", *body, "    return out"], (arrays,)


def writes(ops):
    """Overlapping slices of one array are updated in turn."""
    body = [f"    x[{3 * k}:{3 * k + 8}] += y * {k / ops}" for k in range(ops // 4)]
    return ["def f(x, y):", *body], (normal(ops + 8), normal(8))


def _layers(count):
    for k in range(count):
        yield f"    h = x @ weights[{k}]"
        yield "    h = h - h.mean(axis=1, keepdims=True)"
        yield "    x = x + np.tanh(h / np.sqrt((h * h).mean(axis=1, keepdims=True) + 1)) * 0.01"


def _network(count):
    arguments = [normal(16, 16) + k / count for k in range(count)], normal(8, 16)
    return ["def f(weights, x):", *_layers(count), "    return x.sum()"], arguments


def mlp(ops):
    return _network(ops // 11)


def gradient(ops):
    """The backward pass is two thirds of the operations."""
    lines, arguments = _network(ops // 33)
    return [*lines, "f = rc.grad(f)"], arguments


KINDS = {kind.__name__: kind for kind in (chain, independent, writes, mlp, gradient)}
