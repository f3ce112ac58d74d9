"""Python's own branches, loops and jumps."""

from conformance.fuzz.builder import require
from conformance.fuzz.control.expressions import fill, fresh
from conformance.fuzz.control.scope import INT, RAGGED, SCALAR, SHAPES, Role, Scope, suite
from conformance.fuzz.control.statements import block, swap

MAX_DEPTH = 3
# With whether the counter is an index on axis `a`. A loop of over 32 turns is not unrolled.
_RANGES = (
    *[("range({size:a})", True)] * 4,
    ("range(1, {size:a})", True),
    ("range({size:a} - 1, -1, -1)", True),
    ("reversed(range({size:a}))", True),
    ("range(0, {size:a}, 2)", True),
    ("range(min({int}, {size:a}))", True),
    ("range({int})", False),
    ("range({int}, {int})", False),
    ("range({int}, {int}, -2)", False),
    ("range(2)", False),
    ("range(3)", False),
    ("range(33)", False),
    ("range(34)", False),
)


def body(scope: Scope) -> str:
    require(scope.depth <= MAX_DEPTH)
    return block(scope, scope.choose([1, 1, 2, 2, 3] if scope.depth == 1 else [1, 1, 2]))


def test(scope: Scope) -> str:
    return fill(scope, scope.choose(["{test}"] * 10 + ["{scalar} % 3", "{int}"]))


def branch(scope: Scope) -> str:
    headers = [f"if {test(scope)}"]
    headers += [f"elif {test(scope)}"] * scope.one_in(4) + ["else"] * scope.one_in(2)
    return "\n".join(suite(header, body(scope.nested())) for header in headers)


def define_in_branches(scope: Scope) -> str:
    type = scope.choose([SCALAR, INT, RAGGED, *SHAPES])
    condition, first, second = test(scope), fresh(scope, type), fresh(scope, type)
    name = scope.declare(type)
    if scope.one_in(2):
        return f"{name} = {first} if {condition} else {second}"
    return f"if {condition}:\n    {name} = {first}\nelse:\n    {name} = {second}"


def choose_array(scope: Scope) -> str:
    first = scope.readable(*SHAPES)
    second, condition = scope.readable(first.type), test(scope)
    first.is_shared = second.is_shared = True
    return f"{scope.declare(first.type, Role.VIEW)} = {first} if {condition} else {second}"


def jump(scope: Scope) -> str:
    ways = ["break", "continue"] * 3 * scope.in_loop
    ways += [scope.returns(scope)] * 2 if scope.returns else []
    require(scope.depth or scope.one_in(3))
    way = scope.choose(ways)
    return suite(f"if {test(scope)}", body(scope.nested()) if scope.one_in(3) else "", way)


def failure(scope: Scope) -> str:
    """Its test is seldom met, so that most calls go on."""
    rare = fill(scope, scope.choose(["{scalar} % 7 == 3", "{int} == 4"]), depth=1)
    forms = ["if {}:\n    raise KeyError('planned')", "assert not {}", "rc.check(not {})"]
    return scope.choose(forms).format(rare)


def for_range(scope: Scope) -> str:
    (form, is_index), size = scope.choose(_RANGES), scope.choose("nnm")
    items, inner = fill(scope, form, size, depth=1), scope.nested(is_loop=True)
    counter = inner.declare(INT, Role.FIXED, size * is_index)
    return _loop(scope, inner, f"for {counter} in {items}")


def for_array(scope: Scope) -> str:
    size, inner = scope.choose("nm"), scope.nested(is_loop=True)

    def iterable() -> tuple[str, str]:
        if scope.one_in(3):
            matrix = scope.readable("nm")
            matrix.is_shared = True
            row = inner.declare("m" if size == "n" else "n", Role.VIEW)
            return row.name, matrix.name + ".T" * (size == "m")
        return inner.declare(SCALAR).name, fill(scope, "{array}", size, depth=1)

    target, items = iterable()
    match scope.choose(["plain", "reversed", "enumerate", "zip", "ragged"]):
        case "reversed":
            items = f"reversed({items})"
        case "enumerate":
            counter = inner.declare(INT, Role.FIXED, size)
            target, items = f"{counter}, {target}", f"enumerate({items})"
        case "zip":
            other_target, other = iterable()
            target, items = f"{target}, {other_target}", f"zip({items}, {other})"
        case "ragged":
            ragged = fill(scope, "{ragged}", depth=1)
            target, items = f"{target}, {inner.declare(SCALAR)}", f"zip({items}, {ragged})"
    return _loop(scope, inner, f"for {target} in {items}")


def while_loop(scope: Scope) -> str:
    """It counts first, so that `continue` cannot make it endless."""
    limit = fill(scope, scope.choose(["{int}", "{size:a}", "3", "5"]), depth=0)
    counter = scope.declare(INT, Role.FIXED)
    condition, step = f"{counter} < {limit}", f"{counter} += 1"
    match scope.choose(["plain", "and", "and", "endless"]):
        case "and":
            condition += f" and {test(scope)}"
        case "endless":
            condition, step = "True", f"{step}\nif {counter} > {limit}:\n    break"
    inner = scope.nested(is_loop=True)
    return f"{counter} = 0\n{_loop(scope, inner, f'while {condition}', step)}"


def search(scope: Scope) -> str:
    """A flag, a Python float and the counter are read after the loop."""
    size, found, total = scope.choose("nm"), scope.name("found"), scope.name("total")
    inner = scope.nested(is_loop=True)
    counter = inner.declare(INT, Role.FIXED, size)
    step = fill(inner, f"{total} = {total} / 2 + float({{scalar}})", depth=1)
    hit = suite(f"if {test(inner)}", f"{found} = not {found}", scope.choose(["break", "continue"]))
    rest = body(inner) if scope.one_in(2) else ""
    loop = suite(f"for {counter} in range({size})", step, hit, rest)
    value = f"({counter} if {found} else int({total}) % 7)"
    return f"{found}, {total} = False, 0.0\n{loop}\n{scope.declare(INT)} = {value}"


def double_buffer(scope: Scope) -> str:
    """A stencil that writes one array from another, and swaps them."""
    shape = scope.choose(SHAPES)
    starts = fresh(scope, shape, 1), fresh(scope, shape, 1)
    trips = fill(scope, scope.choose(["{int}", "{size:a}", "33", "34"]), depth=0)
    old, new = scope.declare(shape), scope.declare(shape)
    inner = scope.nested(is_loop=True)
    counter = inner.declare(INT, Role.FIXED)
    steps = [
        f"{new}[1:] = ({old}[1:] + {old}[:-1] + {counter}) % 7",
        f"{old}, {new} = {new}, {old}",
    ]
    steps.insert(scope.choose(range(3)), scope.choose([body, body, jump, swap])(inner))
    loop = suite(f"for {counter} in range({trips})", *steps)
    return f"{old}, {new} = {', '.join(starts)}\n{loop}"


def call(scope: Scope) -> str:
    """A nested function, which can return early."""
    type, name = scope.choose([SCALAR, INT, *SHAPES]), scope.name("f")

    def returns(scope: Scope) -> str:
        return f"return {fresh(scope, type)}"

    argument, inner = fresh(scope, SCALAR), scope.function(returns)
    definition = suite(f"def {name}({inner.declare(SCALAR)})", body(inner), returns(inner))
    return f"{definition}\n{scope.declare(type)} = {name}({argument})"


def _loop(scope: Scope, inner: Scope, header: str, step: str = "") -> str:
    loop = suite(header, step, body(inner))
    return f"{loop}\n{suite('else', body(scope.nested()))}" if scope.one_in(6) else loop
