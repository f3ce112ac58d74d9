"""Corners of NumPy that the conformance table leaves out, errors included."""

import numpy as np
import pytest
from comparing import numbers, same

from conformance.source import load

A = numbers(3, 4, 5)
I = np.array([2, 0, -1])  # noqa: E741

EXPRESSIONS = """
a[i, :, i]
a[:, i, i]
a[0, :, i]
a[i[:, None], ..., i]
a[None, i, None, i]
a[:, i, ..., i]
a[..., [[0, 1], [2, 3]]]
a[[]]
a[np.array(1)]
a[i[0]]
a[i[0], 1:, i[1]]
a[i[0], i[1], i[2]]
a[1, i[0]].T
a[np.array([True, False, True]), 1]
a[i, i[:2]]
a[True], a[False], a.T[i[0] > 0], a[i[0] < 0], i[0][i[0] > 0], i[1, ...][i[1] > 0]
np.argwhere(i[0]), np.argwhere(i[1, ...]), 2 in i[0, ...], 3 in i[0, ...]
a[0, 0, 0, 0]
a[i * 1.0]
a[1.5]
a[i + 5]
a.reshape(5, -1, order="F")
a.T.reshape(-1, order="A")
a.T.ravel("K")
a[:, ::2].reshape(6, 5, copy=False)
a.reshape(7, -1)
np.moveaxis(a, [0, 1], [-1, 0])
np.squeeze(a[:1, :, :1]), np.atleast_3d(i), np.flip(a, (0, 2))
np.transpose(a, (0, 0, 1))
np.broadcast_to(i, (2, 3)), np.unstack(a, axis=1)
np.array([[a[0, 0, 0], 1], [i[0], 2.5]]), np.array([i, [1, 2, 3]], np.int8)
np.array([i, a[0, 0]])
np.full((2, 3), i), np.full_like(i, 2.7), np.zeros_like(a.T, shape=(2, 2))
np.zeros(-1)
np.arange(0.0, 1.0, 0.3), np.arange(5, -5, -3, dtype=np.int8), np.arange(4, dtype="f4")
np.concatenate([a, i], axis=None), np.append(i, 1.5), np.column_stack([i, a[:, 0]])
np.concatenate([a, a[0]])
np.concatenate([a, a[:, :2]])
np.array_split(a, 3, axis=-1), np.hsplit(a, [3, 1])
np.split(a, 2)
np.take(a, i * 3 - 2, axis=1, mode="clip"), a.take(i - 99, 2, mode="wrap"), a.take(99, mode="clip")
np.take(a[:0], i, axis=0, mode="clip")
np.take(a, i, axis=1), a.take(7), np.take_along_axis(a, a.argmax(1, keepdims=True), 1)
np.dot(a, a[0].T), np.inner(a, a[0]), np.outer(i, i), np.tensordot(a, a, ([0, 2], [0, 2]))
a @ a
a.max(initial=2.0, where=a < 0, axis=1), a.sum(initial=3), a.mean(where=a < 9)
a[:0].max()
i.sum(where=[True, False, True]), i.var(where=[True, False, True])
a.sum(axis=(0, 0))
np.add.outer(i, i), np.maximum.accumulate(a, 1), np.logical_xor.reduce(a > 0)
np.round(a * 1.2345, 2), np.round(i * 77, -1), np.nan_to_num(a / 0)
np.clip(i.astype(np.uint8), -5, 300), a.clip(max=1), np.where(a > 0, 1, 0.5)
i ** -1
2 ** i
(i > 0) ** 2, a[0, 0, 0] ** 2, (a * a) ** 0.5
np.add(i, 1.5, dtype=np.float32), np.divmod(i, 2), a[0, 0, 0].item(), a[0, 0].tolist()
np.add(i, 1.5, casting="no")
a.item(7), a.item((1, 2, 3)), np.add(a[0, 0, 0], 1, out=...), np.take(a[0, 0, 0], 0, axis=0)
a[:1, :1, :1].item(5)
np.clip(a, 0)
np.clip(a, 0, 1, min=0)
np.var(a, ddof=1, correction=1)
np.uint8(float(a[0, 0, 0]) + 1000)
np.int64(float(a[0, 0, 0]) * np.inf * 0)
np.matmul(a[0], a[1].T, out=np.zeros((2, 4, 4))), np.dot(i, i, out=np.zeros((), int))
np.dot(a[0], 2.0, out=np.zeros((4, 5), "f4"))
bool(a)
len(a[0, 0, 0])
a.no_such_attribute
np.result_type(a, 1) == float, np.shape(a), np.isscalar(a[0, 0, 0]), a.nbytes
""".strip().splitlines()

STATEMENTS = """
a[i, :, i] = a[0, :, :3].T
a[:, i, i] = i
a[0, :, i] += 1
a[i[0]] *= 2; a[i[1], 1:] = a[i[0], :-1]
row = a[i[0]]; a += 1; i[:] = row[0, :3]; row[1] = 7; a[0] += row
a[:, a[0] > 0] = 1; a[1, :, a[0, 0] > 0] = 2
a[0, 0] = [1, 2, 3, 4, 5]; a[1] = np.ones((1, 1, 5))
a[0] = i
i[0] = a[0, 0, 0] / 0
i[0] = 2**70
np.copyto(a[0], a[1], where=a[2] > 0); a[2].fill(3)
np.copyto(i, 1.5)
np.subtract.at(a, (i, i), 1); np.maximum.at(a[0], [0, 0], a[1, :2])
np.broadcast_to(i, (3,))[0] = 1
a[0, 0, 0] += 1; a.T[0] = a[:, :, 1].T; a.T.reshape(-1)[0] = 99
a.shape[0] = 1
a[a[..., 0] > 0] = [1, 2, 3, 4, 5]; a[1, a[0, :, 0] > 0, 1:] = a[0, 0, :4]
a[a[..., 0] > 0] = [1, 2]
b = np.broadcast_to(a[0, 0, :1], (1,)); b <<= b
a[i[0] > 0] = a[0] + 1; a[i[0] < 0] = 7; i[0, ...][True] = [5]; i[False] = i + 1
y, x = np.mgrid[:4, :5]; a += np.r_[0:4, 9] * y + x; a[0, :, :4][np.diag_indices(4)] = 0
a[i[0], 0, 0] = a[0, 0, :2]
a[0, 0] = [[1, 2, 3, 4, 5]]
a[i + 9] = np.ones(7)
np.add.at(a[0, 0, 0], (), 1)
np.add.at(i, [0], [[1]])
z = np.zeros((3, 3), int, order="F"); z.ravel("K")[1] = 7; a[0] += int(z[1, 0]); a[z] = 1
""".strip().splitlines()


@pytest.mark.parametrize("line", [f"return {e}" for e in EXPRESSIONS] + STATEMENTS)
def test_agrees_with_numpy(line, backend):
    function = load(f"import numpy as np\ndef function(a, i):\n    {line}\n")["function"]
    same(function, (A, I), backend=backend)


def test_a_row_chosen_at_run_time_sees_writes_through_another_argument(backend):
    def function(a, alias, i):
        row = a[i[0]]
        alias[2, 0] = 7
        row[1] += row[0]
        return row

    same(function, lambda: (a := A.copy(), a[:], I), backend=backend)


def test_an_array_with_many_axes_is_transposed():
    same(lambda x: x.T + 1, (numbers(*[1, 1, 2] * 8),))


def test_an_array_that_a_constant_result_holds_twice_is_one_array(backend):
    def function(a):
        rows, columns = np.diag_indices(3)
        columns += 1
        return rows, columns, a[0][rows, columns], np.nonzero(np.eye(2))[1]

    same(function, (A,), backend=backend)
