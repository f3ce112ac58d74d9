"""The hypothesis strategies for whole programs. `program.check(emitter)` judges what they draw."""

from collections.abc import Callable, Sequence

from hypothesis import strategies as st

from conformance.fuzz import elementwise, movement, reductions, writes
from conformance.fuzz.builder import Builder
from conformance.fuzz.choices import variable
from conformance.fuzz.control import programs as control
from conformance.fuzz.control.campaign import DEFAULT_MAX_LINES
from conformance.fuzz.program import Program
from conformance.fuzz.transforms import programs as transformed

DEFAULT_MAX_ELEMENTS = 300_000
# hypothesis mixes larger integers from the source of imported modules into its draws, so that the
# same seed would give other programs after any edit or lazy import.
_DIGIT = 100

# How often each kind of statement is tried. Shrinking moves towards the first.
WEIGHTS: dict[Callable[[Builder], None], int] = {
    elementwise.unary: 3,
    elementwise.binary: 9,
    elementwise.outer: 2,
    elementwise.select: 2,
    elementwise.cast: 2,
    elementwise.transcendental: 2,
    elementwise.carry_error: 3,
    elementwise.recurrence: 1,
    movement.fresh_argument: 1,
    movement.aliased_argument: 3,
    movement.create: 1,
    movement.fill_empty: 1,
    movement.slice_view: 6,
    movement.rearrange: 4,
    movement.reshape: 3,
    movement.join: 2,
    movement.split: 1,
    movement.gather: 2,
    movement.computed_gather: 1,
    reductions.reduction: 6,
    reductions.reduce_and_broadcast: 4,
    reductions.softmax: 1,
    reductions.cumulative: 2,
    reductions.product: 3,
    writes.assign: 5,
    writes.update: 4,
    writes.overlapping: 3,
    writes.ufunc_out: 3,
    writes.assign_under_mask: 1,
    writes.scatter: 2,
    writes.scatter_add: 2,
    writes.sweep: 2,
}
_STATEMENTS = [statement for statement, weight in WEIGHTS.items() for _ in range(weight)]


@st.composite
def programs(
    draw: st.DrawFn, max_elements: int = DEFAULT_MAX_ELEMENTS, max_statements: int = 16
) -> Program:
    """Programs that NumPy runs to the end, or to an IndexError, with one right answer."""
    builder = Builder(_chooser(draw), max_elements)
    builder.attempt(movement.fresh_argument)
    for _ in range(max_statements):
        if not draw(_steps(builder)):
            break
    builder.below = _chooser(draw)
    if builder.one_in(16):
        builder.attempt(movement.out_of_range)
    results = [value for value in builder.unread() if not builder.one_in(8)]
    results += [variable(builder) for _ in range(builder.below(3) if results else 1)]
    return builder.finish(results)


# These two draw a whole program again until it has calls with one right answer, which hypothesis
# cannot shrink through. So it gives them a generator, and `control.reduction` edits their syntax.
def control_programs(
    max_elements: int = DEFAULT_MAX_ELEMENTS,
    max_lines: int = DEFAULT_MAX_LINES,
    families: Sequence[str] = tuple(control.FAMILIES),
) -> st.SearchStrategy[Program]:
    """Programs with branches, loops, higher-order ops and sizes that depend on the data."""
    return st.randoms(use_true_random=True).map(
        lambda random: control.draw(random, random.choice(families), max_elements, max_lines)
    )


def transformed_programs(
    max_lines: int = DEFAULT_MAX_LINES, transforms: Sequence[str] = transformed.TRANSFORMS
) -> st.SearchStrategy[Program]:
    """Such programs under `grad`, `vjp`, `jvp` and `vmap`, alone and in pairs."""
    return st.randoms(use_true_random=True).map(
        lambda random: transformed.draw(random, random.choice(transforms), max_lines)
    )


@st.composite
def _steps(draw: st.DrawFn, builder: Builder) -> bool:
    """One statement, or the end. As a strategy of its own, the shrinker can delete it whole."""
    builder.below = _chooser(draw)
    if builder.below(16) == 0:
        return False
    builder.attempt(builder.choose(_STATEMENTS))
    return True


def _chooser(draw: st.DrawFn) -> Callable[[int], int]:
    def below(count: int) -> int:
        if count <= _DIGIT:
            return draw(st.integers(0, count - 1))
        return (below(count // _DIGIT + 1) * _DIGIT + below(_DIGIT)) % count

    return below
