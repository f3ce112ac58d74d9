"""Programs to differentiate and to batch, of a matrix `x` and a vector `w` as long as its rows."""

import math

import numpy as np

import refcomp as rc

EXPRESSIONS = """
x * w - x / w + w**2 + abs(x) ** w, -x, np.maximum(x, w), np.minimum(x, 0), np.where(x > 0, x, w)
np.clip(x, -0.5, w.max()), x % w, np.fmod(x, w), np.copysign(x, w), np.floor(x) * x, np.ldexp(x, 3)
np.arctan2(x, w), np.hypot(x, w), np.logaddexp(x, w), np.logaddexp2(x, w), np.fmax(x, w), np.modf(x)
x.sum(), x.mean(0), x.max(1), x.min(), x.prod(0), x.prod(), x.var(1), x.std(), np.ptp(x, 0)
x.cumsum(0), x.cumprod(1), np.maximum.accumulate(x, 1), x.sum(1, where=x > 0)
x @ w, w @ x.T, x @ x.T, np.outer(w, w), np.stack([x, x * 2]) @ x.T, x.T @ np.stack([x, -x]), w @ w
x[1:, ::2] * 1, x[::-1].T.reshape(-1)[1:] + 0, np.broadcast_to(w, (2, *x.shape))[1, 1:] * 1, x[0, 0]
np.concatenate([x, w[None]]), np.stack([x[0], w], 1), np.array([w[0], x[1, 1]]), np.full(3, w[0])
x[[0, 2, 0, 0]], x[[0, 1, 0], [1, 1, 1]], x[x.argmax(0), np.arange(len(w))], x[w.argmax() % 2] * w
x[x > 0].sum(), np.log(x[x > 0]).sum(), (x[x[:, 0] > -1] * w).sum(0), x[: 1 + w.argmin() % 2].sum(0)
float(x[0, 0]) * x, math.sin(w[0]) * w, x.astype(np.longlong) + x, x * len(x), np.nan_to_num(x)
""".strip().splitlines()

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


for _line in EXPRESSIONS:
    program(eval(f"lambda x, w: ({_line})", {"np": np, "math": math})).__name__ = _line[:30]


@program
def writes_through_views(x, w):
    y = x * 2
    row = y[1]
    row *= w
    y.T[0] += y[:, 1] ** 2
    y[1:] += y[:-1]
    y[y < 0] = 0.5
    return y * row


@program
def writes_to_its_argument(x, w):
    x[0] *= w
    return np.sin(x)


@program
def scatters_with_repeated_indices(x, w):
    at, results = np.array([0, 2, 0]), []
    for ufunc in (np.add, np.multiply, np.maximum, np.minimum):
        ufunc.at(y := x * 1, at, x[:3] * w)
        results.append(y)
    y = x * 1
    y[at] = np.sin(x[:3])
    y[y > 0] *= w[0]
    return *results, y


@program
def branch_in_which_one_operand_has_no_gradient(x, w):
    return rc.cond(x[0, 0] > 0, lambda x, w: np.sin(x) * w, lambda x, w: x * x, (x, w))


@program
def branch_that_guards_a_root(x, w):
    total = w * 1
    for i in range(len(x)):
        if x[i, 0] > 0:
            total = total * np.sqrt(x[i, 0])
        elif x[i, 1] > 0:
            continue
        total[0] += x[i, 1] * total[1]
    return total


@program
def while_with_a_count_from_the_data(x, w):
    y = x * 1
    while np.abs(y).max() < 3:
        y = y * 1.5 + np.sin(y * w) / 4
    return y


@program
def while_without_a_turn(x, w):
    return rc.while_loop(lambda y: y.sum() > 100, lambda y: (3 * y * w,), (x,))[0] * 1


@program
def newton_with_a_break(x, w):
    y = np.ones_like(w)
    for _ in range(100):
        step = (y * y - w * w - x[0] ** 2) / (2 * y)
        y = y - step
        if np.sqrt((step * step).sum()) < 1e-13:
            break
    return y


@program
def one_element_a_step(x, w):
    flat, y = x.ravel(), np.zeros(40)
    for i in range(1, 40):
        y[i] = np.tanh(y[i - 1] * w[0] + flat[i % 5] + (y * y).sum() / 9)
    return y


@program
def triangular_solve(x, w):
    y = np.zeros(36)
    for i in range(36):
        y[i] = w[i % 2] - np.sin(y[:i]) @ y[:i] * x[i % 3, 0] / 20
    return y


@program
def table_filled_by_nested_loops(x, w):
    def cell(j, i, table):
        table[i, j] = np.logaddexp(table[i - 1, j], table[i, j - 1] * w[0]) * x[i % 3, j % 2]
        return i, table

    def row(i, table):
        return rc.fori_loop(1, i + 2, cell, (i, table))[1:]

    return rc.fori_loop(1, 5, row, (np.ones((5, 6)),))[0]


@program
def stencil_with_swapped_buffers(x, w):
    u, v = x * 1, x * 0
    for _ in range(35):
        v[1:] = np.sin(u[:-1] + u[1:] * w)
        u, v = v, u
    return u


@program
def array_that_shrinks(x, w):
    rest, total = x.ravel() * 1, w * 0
    while len(rest) > 2:
        rest = np.sin(rest[rest > rest.min()] * 1.1)
        total = total + rest.sum() * w
    return total


@program
def size_that_leaves_a_branch(x, w):
    y = rc.cond(w[0] > 0, lambda: x[x > 0] ** 2, lambda: np.exp(w))
    return np.sin(y).sum()


@program
def recurrent_cell(x, w):
    def step(state, row):
        h = np.tanh(state["h"] * w + row)
        return {"h": h, "count": state["count"] + 1}, h.sum() * state["count"]

    state, ys = rc.scan(step, {"h": w * 0, "count": 0}, x)
    return state["h"], ys


def affine(a, b):
    return a[0] * b[0], b[0] * a[1] + b[1]


@program
def associative_scans(x, w):
    forwards = rc.associative_scan(affine, (x, x * w))
    backwards = rc.associative_scan(affine, (x * w, x[::-1]), axis=1, reverse=True)[1]
    closed = rc.associative_scan(lambda a, b: a + b + a * b * w, x)
    return forwards, backwards, closed


@program
def generic_scan_of_matrices(x, w):
    return rc.associative_scan(lambda a, b: b @ a, x[:, :2, None] * w[:2], combine_mode="generic")


@program
def checkpoints(x, w):
    def layer(h):
        return rc.fori_loop(0, 3, lambda i, h: (np.tanh(h * w),), (h,))[0] + h, h.sum()

    h, total = rc.checkpoint(layer)(x)
    return rc.fori_loop(0, 2, lambda i, h: (rc.checkpoint(layer)(h)[0],), (h,))[0] * total


def as_loss(function):
    def loss(x, w):
        return sum(np.sin(y).sum() for y in flattened(function(x * 1, w)))

    return loss


def flattened(tree):
    return [x for part in tree for x in flattened(part)] if isinstance(tree, tuple) else [tree]
