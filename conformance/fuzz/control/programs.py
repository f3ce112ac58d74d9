"""Draws whole programs, each from one family of statements."""

from random import Random

from conformance.fuzz.control import higher_order, python_flow, statements
from conformance.fuzz.control.calls import ARGUMENTS, PARAMETERS, Setting, comparable, draw_calls
from conformance.fuzz.control.expressions import WHOLE_NUMBERS, fresh
from conformance.fuzz.control.scope import INT, SCALAR, Role, Scope, Statement, Variable, suite
from conformance.fuzz.program import Program
from conformance.tolerance import EXACT_BUT_ZEROS

_SIMPLE: dict[Statement, int] = {
    statements.define: 4,
    statements.rebind: 12,
    statements.write: 14,
    statements.copy_over: 2,
    statements.snapshot: 2,
    statements.swap: 3,
    statements.view: 3,
    statements.narrow: 4,
}
_PYTHON: dict[Statement, int] = {
    python_flow.branch: 8,
    python_flow.define_in_branches: 2,
    python_flow.choose_array: 1,
    python_flow.jump: 9,
    python_flow.failure: 1,
    python_flow.for_range: 8,
    python_flow.for_array: 4,
    python_flow.while_loop: 3,
    python_flow.double_buffer: 1,
    python_flow.search: 1,
    python_flow.call: 1,
}
_HIGHER_ORDER: dict[Statement, int] = {
    higher_order.cond: 5,
    higher_order.fori_loop: 4,
    higher_order.while_loop: 3,
    higher_order.scan: 5,
    higher_order.associative_scan: 4,
}
# How often each kind of statement is tried.
FAMILIES = {
    "sizes": _SIMPLE,
    "values": _SIMPLE | {statements.risky_index: 3, python_flow.failure: 2},
    "python": _SIMPLE | _PYTHON,
    "carries": _SIMPLE
    | _PYTHON
    | {statements.snapshot: 8, statements.swap: 10, statements.view: 8},
    "higher-order": _SIMPLE | _HIGHER_ORDER,
    "mixed": _SIMPLE | _PYTHON | _HIGHER_ORDER | {statements.risky_index: 1},
}
# The same values as the arguments, read from elsewhere.
_OUTSIDE = ("k = outside.k", 'y = outside.arrays["y"]', 'z = outside.arrays["z"]')
_CALLS = 6
_RETURN = "return <results>"


def draw(random: Random, family: str, max_elements: int, max_lines: int) -> Program:
    """A program of which at least two calls return, within `max_lines` executed lines each."""
    while True:
        source = _source(random, family)
        calls = comparable(source, draw_calls(random, _CALLS, max_elements), max_lines)
        if sum(calls.values()) >= 2:
            dynamic = random.choice([None, True, True])
            is_aliased = any(Setting(*call).layouts[1] in "=+" for call in calls)
            exact = EXACT_BUT_ZEROS
            return Program(source, exact, exact, tuple(calls), dynamic, True, is_aliased)


def _source(random: Random, family: str) -> str:
    weights = FAMILIES[family]
    tried = [each for each in weights for _ in range(weights[each])]
    scope = Scope(random, WHOLE_NUMBERS, tried, False)
    scope.is_terse = family == "carries" or scope.one_in(3)
    scope.returns = lambda scope: _RETURN
    for name, type in zip("wzyx", ["nm", "m", "n", "n"]):
        # An argument that is rebound is the caller's memory on some runs only.
        is_rebound = scope.one_in(6)
        role = Role.OWNER if is_rebound else Role.FIXED
        scope.variables.append(Variable(name, type, role, is_shared=is_rebound))
    scope.variables += [Variable(name, INT, Role.FIXED) for name in "nmjk"]
    lines = [*random.sample(_OUTSIDE, random.randint(0, 2)), "n, m = len(x), len(z)", *state(scope)]
    scope.by_value = family != "sizes"
    if scope.by_value and scope.one_in(2):  # so that no guard can settle what follows from them
        lines.append("j, k = int(x[:1].sum()), k + int(z[-1:].sum())")
    if scope.one_in(4):
        lines.append(statements.view(scope))
    results = [each for each in scope.variables if each.role is not Role.FIXED]
    lines += [main_block(scope, family), _RETURN]
    program = suite(f"def program({PARAMETERS})", *lines)
    dtype = random.choice(["int64", "float64", "float32", "int32"])
    return f"import refcomp as rc\n\nT = np.{dtype}\n\n\n{ARGUMENTS}\n\n{program}\n".replace(
        _RETURN, f"return {_results(scope, results)}"
    )


def state(scope: Scope) -> list[str]:
    """The variables that the program returns. Some are kept in an object or a dict."""
    homes = {"{}": "", "box.{}": "box = Box()", "table['{}']": "table = {}"}
    home = scope.choose(["{}", "{}", *homes])
    lines, types = [homes[home]], scope.random.choices(statements.TYPES, k=scope.choose([1, 2, 3]))
    for type in [SCALAR, *types, *types[-1:] * scope.one_in(2)]:
        value, variable = fresh(scope, type, depth=1), scope.declare(type)
        variable.name = scope.choose(["{}", home]).format(variable)
        lines.append(f"{variable} = {value}")
    return lines


def main_block(scope: Scope, family: str) -> str:
    """It has a branch or a loop, if the family has any."""
    known = len(scope.variables)
    while True:
        block = statements.block(scope, scope.random.randint(1, 4))
        if family in ("sizes", "values") or ":\n" in block or "_scan(" in block:
            return block
        del scope.variables[known:]


def _results(scope: Scope, results: list[Variable]) -> str:
    """Two results that are one new array on some runs only come back apart, so one is copied."""
    shared = [v for v in results if v.is_array and (v.is_shared or v.role is Role.VIEW)]
    copied = scope.random.sample(shared, max(len(shared) - 1, 0))
    return ", ".join(f"{each}.copy()" if each in copied else each.name for each in results)
