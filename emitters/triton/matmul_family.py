"""The variants of a matrix product with symbolic sizes or strides."""

from __future__ import annotations

from dataclasses import replace

from emitters.triton.matmul import Method, Problem, choose_method, write_matmul
from emitters.triton.variants import Grid, Numbers
from refcomp.runtime.executor import ALIGNMENT
from refcomp.shapes.affine import LEAST, Affine, Size, Variable, is_static, substitute

# Smaller tiles would only add variants, for products that take no longer than their launch.
_LEAST_SIZE = 64


class MatmulFamily:
    vector_pointers = frozenset(range(3))
    passed = 3

    def __init__(
        self, problem: Problem, name: str, variables: dict[Variable, int], interpreted: bool
    ) -> None:
        self._problem, self._name, self._interpreted = problem, name, interpreted
        self.variables = variables
        # The kernel's parameter for each symbolic size. A stride alone can be negative.
        self._parameters: dict[Size, Variable] = {}
        for label, size in problem.labelled_sizes():
            if not is_static(size):
                self._parameters.setdefault(
                    size, Variable(label, LEAST if "stride" in label else 0)
                )
        self.measures = tuple(self._parameters)
        narrowest = min(problem.dtype.itemsize, problem.result_dtype.itemsize)
        self._lanes = ALIGNMENT // (1 if problem.has_bytes else narrowest)
        # Lines in memory must start and end at whole vectors.
        m, n, k = problem.m, problem.n, problem.k
        lines = [stride for axis in problem.batch for stride in axis[1:]]
        for shape, strides in zip([(m, k), (k, n), (m, n)], problem.strides):
            lines += [size if stride == 1 else stride for size, stride in zip(shape, strides)]
        self._multiples = [k for k, size in enumerate(self.measures) if size in lines]

    def choose(self, measures: Numbers, is_aligned: bool) -> Method:
        values = dict(zip(self.measures, measures))
        actual = self._problem.map_sizes(lambda size: values.get(size, size))
        ample = self._problem.map_sizes(
            lambda size: max(values[size], _LEAST_SIZE) if size in values else size
        )
        is_aligned = is_aligned and not any(measures[k] % self._lanes for k in self._multiples)
        method = choose_method(actual, is_aligned, self._interpreted, tiled_like=ample)
        is_wide = method.is_wide or method.is_batch_wide or max(map(abs, measures)) >= 2**31
        return replace(method, is_wide=is_wide, is_batch_wide=is_wide)

    def write(self, variant: Method) -> Grid:
        parameters = list(self._parameters.values())
        problem = self._problem.map_sizes(
            lambda size: size if is_static(size) else Affine.of(self._parameters[size])
        )
        multiples = {parameters[k]: self._lanes for k in self._multiples if variant.is_aligned}
        kernel, programs, _ = write_matmul(problem, self._name, variant, parameters, multiples)
        meanings = dict(zip(parameters, self.measures))
        return Grid(kernel, substitute(programs, meanings.get), self.measures)  # type: ignore[arg-type]
