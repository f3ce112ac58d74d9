"""What surrounds the kernels on each call: the guards on arrays, and the memory of results."""

import gc
import pickle

import numpy as np
import pytest

import refcomp as rc

LARGE = 1 << 18


def unaligned():
    return np.zeros(6 * 8 + 1, np.uint8)[1:].view(np.float64).reshape(2, 3)


@pytest.mark.parametrize(
    "other",
    [
        np.ones((2, 3), np.float32),
        np.ones((2, 3), np.int64),
        np.ones((3, 2)),
        np.ones((2, 3, 1)),
        np.ones((3, 2)).T,
        np.ones((2, 6))[:, ::2],
        np.ones(()),
        np.float64(1),
        1.0,
    ],
    ids=repr,
)
@pytest.mark.parametrize("position", [0, 1])
def test_an_array_that_differs_in_any_way_compiles_again(other, position):
    compiled, arguments = (
        rc.compile(lambda *xs: [x * 2 for x in xs], backend="c"),
        [np.ones((2, 3))],
    )
    compiled(*arguments, np.ones((2, 3)))
    arguments.insert(position, other)
    for result, argument in zip(compiled(*arguments), arguments):
        np.testing.assert_array_equal(result, argument * 2, strict=True)
    assert compiled.stats.compiles == 2


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (unaligned(), "not aligned"),
        (np.ma.ones((2, 3)), "subclass"),
        (np.ones((2, 3), ">f8"), "not supported"),
    ],
)
def test_an_array_that_kernels_cannot_take_is_refused_on_a_later_call_too(other, words):
    compiled = rc.compile(lambda x: x * 2, backend="c")
    compiled(np.ones((2, 3)))
    with pytest.raises(rc.RefcompError, match=words):
        compiled(other)


def test_an_array_that_has_become_read_only_is_not_written():
    compiled, x = rc.compile(lambda x: x.fill(3), backend="c"), np.ones(3)
    compiled(x.copy())
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(x)
    assert x.tolist() == [1, 1, 1]


def test_an_equal_dtype_need_not_be_the_same_object():
    compiled, x = rc.compile(lambda x: x * 2, backend="c"), np.ones(3)
    compiled(x)
    assert (copy := pickle.loads(pickle.dumps(x))).dtype is not x.dtype
    assert compiled(copy).tolist() == [2, 2, 2]
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_results_memory_is_used_again_only_when_its_last_view_has_died(dynamic):
    compiled, x = rc.compile(lambda x: x + 1, backend="c", dynamic=dynamic), np.zeros(LARGE)
    first = compiled(x)
    address, view = first.ctypes.data, memoryview(first[5:])
    del first
    gc.collect()
    others = [compiled(x + 1) for _ in range(3)]
    assert address not in [each.ctypes.data for each in others]
    assert view[0] == view[-1] == 1
    del view
    assert compiled(x).ctypes.data == address


def test_a_large_result_is_an_ordinary_array():
    result = rc.compile(lambda x: x + 1, backend="c")(np.zeros(LARGE))
    assert result.flags.owndata and result.base is None
    result.resize(2 * LARGE, refcheck=False)
    assert (result[:LARGE] == 1).all() and not result[LARGE:].any()
    result.resize(3, refcheck=False)
    assert result.tolist() == [1, 1, 1]
    name = np._core.multiarray.get_handler_name
    assert (name(result), name(np.ones(LARGE))) == ("refcomp", "default_allocator")
