"""The ways to run a step that are worth timing. Each is a few steps. The first is the default."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TypeAlias

from emitters.triton import library
from emitters.triton.epilogue import is_idle
from emitters.triton.launches import (
    LibraryProduct,
    RoutineStep,
    Setting,
    TunedLaunch,
    TunedProduct,
    aligned_operands,
    epilogue_of,
    problem_of,
    variables_of,
)
from emitters.triton.matmul_plan import Problem, styles_for
from emitters.triton.sizes import indexed, is_symbolic
from emitters.triton.target import BYTES_A_SECOND, LAUNCH_SECONDS, multiplications_a_second
from emitters.triton.tiling import Leaning
from refcomp.schedule.loops import Kernel, indirections
from refcomp.schedule.program import Launch
from refcomp.shapes.guesses import typical

Way: TypeAlias = tuple[RoutineStep, ...]

_LEANINGS = [Leaning(*pair) for pair in itertools.product((1, 0.25, 0.5, 2, 4), (1, 0.5, 2))]
# Building a product's kernel takes a second or two, and cuBLAS is seldom beaten at the product
# itself. So fusing is tried only where it could save this share of the time.
_LEAST_SAVING = 0.1
_FEW_VECTORS = 16


def ways_to_run(
    step: RoutineStep, setting: Setting, autotunes: bool, has_library: bool, is_steered: bool
) -> list[Way]:
    """`is_steered`: the step is in a branch or a loop of the device's, and so must be a node."""
    if isinstance(step, Launch):
        if not autotunes or not _can_be_timed(step.kernel):
            return [(step,)]
        return [(TunedLaunch(step.kernel, step.arguments, step.location, x),) for x in _LEANINGS]

    bare, epilogue = replace(step, epilogue=None), epilogue_of(step)
    later: Way = (step.epilogue,) if epilogue and not is_idle(epilogue) else ()
    problem, by_library = problem_of(step, setting), (LibraryProduct(**vars(bare)), *later)
    if variables_of(bare):
        is_taken = has_library and not is_steered and library.takes_dtypes(problem)
        return [by_library if is_taken else (bare, *later)]
    can_fuse = later and _can_be_timed(step.epilogue.kernel)
    own: Way = (step,) if can_fuse else (bare, *later)
    ways = [own]
    if has_library and library.library_product(problem, len(aligned_operands(bare, ())) == 3):
        # cuBLAS is weak at stacks of wide floats, and at a few vectors of them.
        is_odd = problem.dtype.itemsize >= 4 and (problem.batch or _is_skinny(problem))
        is_open = autotunes or (
            (can_fuse or is_odd) and _share_of_epilogue(problem) >= _LEAST_SAVING
        )
        ways = [own, by_library] if is_open else [by_library]
    if autotunes:
        ways += [(TunedProduct(**vars(own[0]), style=x), *own[1:]) for x in styles_for(problem)]
        ways += [(bare, *later)] * bool(can_fuse)
    return ways


def _can_be_timed(kernel: Kernel) -> bool:
    """Timing is on made-up data, which would not do as indices."""
    return not is_symbolic(kernel) and not any(indirections(x.index) for x in indexed(kernel))


def _is_skinny(problem: Problem) -> bool:
    return min(typical(problem.m), typical(problem.n)) <= _FEW_VECTORS


def _share_of_epilogue(problem: Problem) -> float:
    """A launch, and the result's way to memory and back, over the least time of the product."""
    results = problem.multiplications / typical(problem.k)
    saved = LAUNCH_SECONDS + 2 * results * problem.result_dtype.itemsize / BYTES_A_SECOND
    return (
        saved
        * multiplications_a_second(problem.dtype, problem.allow_tf32)
        / problem.multiplications
    )
