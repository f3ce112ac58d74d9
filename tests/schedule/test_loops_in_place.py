"""Textbook algorithms change single elements, so their loops must copy no array."""

import numpy as np
import pytest

import refcomp as rc


def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def bubble_sort(x):
    is_sorted = False
    while not is_sorted:
        is_sorted = True
        for i in range(len(x) - 1):
            if x[i] > x[i + 1]:
                x[i], x[i + 1], is_sorted = x[i + 1], x[i], False


def heapify(x):
    for k in range(len(x) // 2, -1, -1):
        while (child := 2 * k + 1) < len(x):
            if child + 1 < len(x) and x[child + 1] > x[child]:
                child += 1
            if x[k] >= x[child]:
                break
            x[k], x[child], k = x[child], x[k], child


def partition(x):
    low, high, pivot = 0, len(x) - 1, x[0]
    while True:
        while x[low] < pivot:
            low += 1
        while x[high] > pivot:
            high -= 1
        if low >= high:
            return low
        x[low], x[high] = x[high], x[low]
        low, high = low + 1, high - 1


def follow_cycles(x):
    for i in range(len(x)):
        if x[i] < 0:
            continue
        k = i
        while x[k] >= 0:
            assert k < len(x)
            following = x[k]
            x[k] = -1 - i
            k = int(following)


def sieve(x):
    for i in range(2, len(x)):
        if x[i]:
            for k in range(i * i, len(x), i):
                x[k] = 0
        elif x[x[i - 1]] % 2:
            x[x[i - 1]] -= 1


@pytest.mark.parametrize("returns_a_copy", [False, True])
@pytest.mark.parametrize(
    "algorithm", [insertion_sort, bubble_sort, heapify, partition, follow_cycles, sieve]
)
def test_no_array_is_copied(algorithm, returns_a_copy):
    def function(x):
        x = x.copy() if returns_a_copy else x
        algorithm(x)
        return x

    x, compiled = np.random.default_rng(0).permutation(1000), rc.compile(function, backend="c")
    assert compiled.explain(x).peak_bytes < x.nbytes
    np.testing.assert_array_equal(compiled(x.copy()), function(x.copy()))
