"""Draws a smooth program, the transform to apply to it, and its calls."""

from random import Random
from typing import Any

from conformance.fuzz.control import higher_order, python_flow
from conformance.fuzz.control import statements as simple
from conformance.fuzz.control.calls import INTS, PARAMETERS, comparable
from conformance.fuzz.control.expressions import fill
from conformance.fuzz.control.programs import main_block, state
from conformance.fuzz.control.scope import (
    INT,
    RAGGED,
    SCALAR,
    Role,
    Scope,
    Statement,
    Variable,
    suite,
)
from conformance.fuzz.transforms import statements
from conformance.fuzz.transforms.claims import Case
from conformance.fuzz.transforms.grammar import SMOOTH
from conformance.fuzz.transforms.program import HEADER, TransformedProgram
from conformance.tolerance import EXACT

# The outermost first. They are taken in turn, so one that is listed twice is drawn twice as often.
TRANSFORMS = (
    *("grad", "vmap", "vjp", "jvp", "vmap-grad", "grad-vmap", "jvp-grad"),
    *("grad", "vmap", "vjp", "grad-grad", "vmap-jvp", "jvp-vmap", "grad-jvp", "jvp-jvp"),
)
_SIMPLE: dict[Statement, int] = {
    simple.define: 4,
    simple.rebind: 4,
    simple.write: 7,
    simple.copy_over: 1,
    simple.snapshot: 2,
    simple.swap: 3,
    simple.view: 3,
    simple.narrow: 1,
    statements.write: 10,
    statements.recur: 10,
    statements.hook: 1,
}
_PYTHON: dict[Statement, int] = {
    python_flow.branch: 7,
    python_flow.define_in_branches: 1,
    python_flow.choose_array: 1,
    python_flow.jump: 7,
    python_flow.for_range: 9,
    python_flow.for_array: 3,
    python_flow.while_loop: 4,
    python_flow.double_buffer: 1,
    python_flow.search: 1,
    python_flow.call: 1,
    statements.checkpoint: 2,
    statements.map_rows: 2,
}
_HIGHER_ORDER: dict[Statement, int] = {
    higher_order.cond: 4,
    higher_order.fori_loop: 3,
    higher_order.while_loop: 3,
    higher_order.scan: 4,
    statements.associative_scan: 4,
    statements.checkpoint: 4,
    statements.map_rows: 4,
}
_FAMILIES: dict[str, dict[Statement, int]] = {
    "values": _SIMPLE,
    "python": _SIMPLE | _PYTHON,
    # What a loop overwrites and hands on is what the backward pass has to restore.
    "carries": {
        **dict.fromkeys([simple.swap, simple.snapshot, simple.view, simple.write], 2),
        **dict.fromkeys([python_flow.branch, python_flow.jump, python_flow.while_loop], 2),
        statements.checkpoint: 1,
        statements.recur: 3,
        python_flow.for_range: 6,
        statements.write: 10,
    },
    "higher-order": _SIMPLE | _HIGHER_ORDER,
    "mixed": _SIMPLE | _PYTHON | _HIGHER_ORDER,
}
# Mostly small, since each element is one more chance of being near a kink.
_SIZES = (0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 9, 17, 33)
_CALLS = 3
_RETURN = "return <results>"


def draw(random: Random, transform: str, max_lines: int) -> TransformedProgram:
    """A program of which some call returns, within `max_lines` executed lines."""
    while True:
        case = _case(random, transform)
        # Each of these is copied on entry, so that it may be shared and still be written to.
        copied = [axis is None or random.random() < 0.4 for axis in case.in_axes]
        source = _source(random, case, copied)
        drawn = _calls(random, case, may_alias=all(copied[:2]) and "vmap" not in transform)
        calls = tuple(c for c, returns in comparable(source, drawn, max_lines).items() if returns)
        if calls:
            return TransformedProgram(source, EXACT, EXACT, calls, case=case)


def _case(random: Random, transform: str) -> Case:
    in_axes: list[int | None] = [0] * 4
    if "vmap" in transform:
        in_axes = [random.choice([None, None, 0, 0, 1, -1]) for _ in in_axes]
        in_axes[random.randrange(4)] = random.choice([0, 1, -1])
    return Case(
        transform,
        argnums=tuple(sorted(random.sample(range(4), random.choice([1, 2, 3, 4, 4])))),
        in_axes=tuple(in_axes),
        out_axis=random.choice([0, 0, -1]),
        dynamic=random.choice([None, True]),
        budget=random.choice([0.0, 1.0, 1.0, round(random.random(), 2)]),
        solver=random.choice(["greedy", "dp", "ilp"]),
    )


def _calls(random: Random, case: Case, may_alias: bool) -> list[tuple[Any, ...]]:
    calls: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}
    layouts = "".join(random.choices("ccctrs", k=4))
    if may_alias and random.random() < 0.3:
        layouts = f"{layouts[0]}={layouts[2:]}"
    for number in range(_CALLS):
        setting = (random.choice(_SIZES), random.choice(_SIZES[:-3]), *random.choices(INTS, k=2))
        examples = random.choice([1, 2, 3, 3, 4]) if "vmap" in case.transform else 1
        seeds = [
            tuple(10 * number + example * (axis is not None) for axis in case.in_axes)
            for example in range(examples)
        ]
        calls[setting] = [(*setting, layouts, each) for each in seeds]
    return [call for batch in calls.values() for call in batch]


def _source(random: Random, case: Case, copied: list[bool]) -> str:
    family = random.choice(list(_FAMILIES))
    tried = [each for each, weight in _FAMILIES[family].items() for _ in range(weight)]
    scope = Scope(random, SMOOTH, tried, by_value=False, returns=lambda scope: _RETURN)
    scope.is_terse = family == "carries" or scope.one_in(2)
    lines = ["n, m = len(x), len(z)"]
    for name, type, is_copied in zip("xyzw", ["n", "n", "m", "nm"], copied):
        scope.variables.append(Variable(name, type, Role.OWNER if is_copied else Role.FIXED))
        lines += [f"{name} = {name}.copy()"] * is_copied
    scope.variables += [Variable(name, INT, Role.FIXED) for name in "nmjk"]
    # With no scalar to start from, many would be constants, and so would the tests on them.
    start = fill(scope, "{place:a}[0] * {place:b}[-1]", depth=0)
    lines += [f"{scope.declare(SCALAR)} = {start}", *state(scope)]
    scope.by_value = True
    if scope.one_in(2):  # so that trip counts and places differ between the examples
        lines.append("j, k = int(x[0] * 2 + 2), k + int(z[-1])")
    results = [each for each in scope.variables if each.role is not Role.FIXED or each.is_array]
    lines += [main_block(scope, family), _RETURN]
    returned = simple.listed([_result(each, case) for each in results])
    program = suite(f"def program({PARAMETERS})", *lines).replace(_RETURN, f"return {returned}")
    return f"{HEADER}\nT = np.float64\n\n\nclass Box:\n    pass\n\n\n{program}\n"


def _result(variable: Variable, case: Case) -> str:
    """A float, which shares no memory and which `rc.vmap` can stack."""
    if variable.type == RAGGED and "vmap" in case.transform:
        return f"np.sin({variable}).cumsum().sum()"
    return f"{variable}.copy()" if variable.is_array else f"T({variable})"
