"""The statements that matter to derivatives, beside those of `control`."""

from conformance.fuzz.builder import require
from conformance.fuzz.control.expressions import fill, fresh
from conformance.fuzz.control.python_flow import MAX_DEPTH, body
from conformance.fuzz.control.scope import SCALAR, SHAPES, Scope, suite
from conformance.fuzz.control.statements import listed

# `@` is the target. Each of these needs the value that it overwrites, or repeats an index.
_WRITES = (
    "@[...] *= np.cos({array})",
    "@[{index1:a}] = np.sin(@[{index1:a}] * {scalar})",
    "@[{index:a}] *= np.cos({scalar})",
    "@[{index:a}] = np.tanh(@[{index:a}] + (@ * @).mean())",
    "@[{slice1}] *= np.sin({place}[{slice1}])",
    "@[1:] *= np.cos(@[:-1])",
    "@[::-1][{slice}] /= 2 + np.sin({scalar})",
    "@.T[{slice}] *= np.cos({scalar})",
    "np.tanh(@, out=@)",
    "np.multiply(@, {term}, out=@, where={mask})",
    "@[np.arange({size:a}) // 2] = {array} * 1",
    "@[np.arange({size:a}) // 2] += {array}",
    "@[{array:ab}.argmax(1) % {size:a}] = np.sin({array})",
    "np.add.at(@, {array:ab}.argmax(1) % {size:a}, np.sin({array}))",
    "np.multiply.at(@, np.arange({size:a}) // 2, np.cos({array}))",
    "np.maximum.at(@, np.arange({size:a}) // 3, {array} * 1)",
    "np.minimum.at(@, {array:ab}.argmin(1) % {size:a}, {array} * 1)",
    "@[{mask}] *= np.cos({scalar})",
    "@[{mask1}] = np.sin({array}[{mask1}])",
)
# Associative but for rounding, with how many arrays each takes.
_COMBINATIONS = (
    ("p + q", 1),
    ("p * q", 1),
    ("np.maximum(p, q)", 1),
    ("np.logaddexp(p, q)", 1),
    ("np.where(q > 0.1, q, p)", 1),
    ("(p[0] * q[0], q[0] * p[1] + q[1])", 2),
    ("(p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0])", 2),
    ("(np.maximum(p[0], q[0]), np.where(q[0] > p[0], q[1], p[1]))", 2),
)


def write(scope: Scope) -> str:
    target = scope.writable(*SHAPES)
    return fill(scope, scope.choose(_WRITES).replace("@", target.name), target.type, depth=1)


def recur(scope: Scope) -> str:
    """A step that is not linear, so that the backward pass needs the value of every turn."""
    target = scope.choose([each for each in scope.rebindable() if each.type in (SCALAR, *SHAPES)])
    form = scope.choose(["np.sin({0}) + {1} / 2", "{0} * np.cos({1})", "np.tanh({0} * {1}) + {0}"])
    return f"{target} = {form.format(target, fresh(scope, target.type, 1))}"


def associative_scan(scope: Scope) -> str:
    type, (combination, count) = scope.choose([*SHAPES, "nm"]), scope.choose(_COMBINATIONS)
    axis = scope.choose([0, 1, -1] if type == "nm" else [0, -1])
    mode = scope.choose(["pointwise", "pointwise", "generic"])
    xs = fill(scope, ", ".join(["np.sin({array})"] * count), type, depth=1)
    options = f"axis={axis}, reverse={scope.one_in(3)}, combine_mode={mode!r}"
    names = ", ".join(scope.declare(type).name for _ in range(count))
    return f"{names} = rc.associative_scan(lambda p, q: {combination}, ({xs}), {options})"


def checkpoint(scope: Scope) -> str:
    require(scope.depth < MAX_DEPTH)
    given, returned = (
        scope.random.choices([SCALAR, *SHAPES], k=scope.choose([1, 2])) for _ in range(2)
    )
    name, arguments = scope.name("region"), [fresh(scope, type, 1) for type in given]
    inner = scope.function()
    inner.writes_outer &= scope.one_in(2)
    header = f"def {name}({listed([inner.declare(type) for type in given])})"
    lines = body(inner), f"return {listed([fresh(inner, type) for type in returned])}"
    results = listed([scope.declare(type) for type in returned])
    return f"{suite(header, *lines)}\n{results} = rc.checkpoint({name})({listed(arguments)})"


def map_rows(scope: Scope) -> str:
    """`rc.vmap` inside the program, so that it nests and closes over what a loop carries."""
    require(scope.depth < MAX_DEPTH)
    name, inner = scope.name("each"), scope.function()
    size, other = scope.choose([("n", "m"), ("m", "n")])
    inner.writes_outer = False
    rows = fill(scope, "{array:ab} * 1, {array:a}", size, depth=1)
    header = f"def {name}({inner.declare(other)}, {inner.declare(SCALAR)})"
    statements, type = body(inner), scope.choose([SCALAR, other])
    definition = suite(header, statements, f"return {fresh(inner, type)}")
    result = scope.declare(size if type == SCALAR else "nm")
    return f"{definition}\n{result} = mapped({name})({rows}){'.T' * (type == 'n')}.copy()"


def hook(scope: Scope) -> str:
    """The hook leaves the gradient as it is, so that differences still give it."""
    type = scope.choose([SCALAR, *SHAPES])
    value, answer = fresh(scope, type), scope.choose(["g * 1", "None"])
    return f"{scope.declare(type)} = rc.on_grad({value}, lambda g: {answer})"
