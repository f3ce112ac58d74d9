"""`rc.cond`, the loops and the scans. Run plainly, they are their own reference."""

from dataclasses import dataclass

from conformance.fuzz.builder import require
from conformance.fuzz.control.expressions import fill, fresh
from conformance.fuzz.control.python_flow import MAX_DEPTH, body, test
from conformance.fuzz.control.scope import INT, RAGGED, SCALAR, SHAPES, Role, Scope, suite
from conformance.fuzz.control.statements import listed

_CARRIES = (SCALAR, SCALAR, INT, *SHAPES)
# Exactly associative on whole numbers, and only the first two commute.
_COMBINATIONS = (
    "np.maximum(p, q)",
    "(p + q) % 7",
    "np.where(q != 0, q, p)",
    "np.where(p > 2, p, q)",
)


@dataclass(frozen=True)
class _Tree:
    """A container of leaves of these types."""

    types: list[str]
    is_dict: bool

    @staticmethod
    def draw(scope: Scope, types: tuple[str, ...]) -> "_Tree":
        return _Tree([scope.choose(types) for _ in range(scope.choose([1, 2, 3]))], scope.one_in(3))

    def pack(self, leaves: list[str]) -> str:
        """The inside of a tuple, whose last item may be a dict."""
        if self.is_dict:
            return listed([*leaves[:-1], f"{{'leaf': [{leaves[-1]}]}}"])
        return listed(leaves)

    def unpack(self, scope: Scope) -> tuple[list[str], str]:
        """Declare the leaves. Gives names for the tuple's items, and a line that opens the dict."""
        names = [scope.declare(type).name for type in self.types]
        if not self.is_dict:
            return names, ""
        tree = scope.name("tree")
        return [*names[:-1], tree], f"{names[-1]} = {tree}['leaf'][0]"

    def fresh(self, scope: Scope) -> str:
        return self.pack([fresh(scope, type) for type in self.types])

    def next(self, scope: Scope) -> str:
        """Each leaf is new, or is a variable of the function that no other leaf is."""
        unused, leaves = scope.rebindable(), []
        for type in self.types:
            own = [each for each in unused if each.type == type]
            if own and not scope.one_in(3):
                unused.remove(leaf := scope.choose(own))
                grown = f"({leaf} + {fresh(scope, type, 1)}) % 13" if type != RAGGED else leaf
                leaves.append(str(scope.choose([leaf, grown])))
            else:
                leaves.append(fresh(scope, type))
        return self.pack(leaves)

    def receive(self, scope: Scope, call: str, pattern: str = "{}") -> str:
        names, opening = self.unpack(scope)
        return f"{pattern.format(listed(names))} = {call}\n{opening}".rstrip()


def _function(scope: Scope) -> Scope:
    require(scope.depth < MAX_DEPTH)
    return scope.function()


def _statements(scope: Scope) -> str:
    return "" if scope.one_in(4) else body(scope)


def cond(scope: Scope) -> str:
    operands, results = _Tree.draw(scope, _CARRIES), _Tree.draw(scope, (*_CARRIES, RAGGED))
    names, definitions = [scope.name("side"), scope.name("side")], list[str]()
    for name in names:
        inner = _function(scope)
        parameters, opening = operands.unpack(inner)
        header = f"def {name}({', '.join(parameters)})"
        definitions += [suite(header, opening, _statements(inner), f"return {results.next(inner)}")]
    call = f"rc.cond({test(scope)}, {listed(names)}, ({operands.fresh(scope)}))"
    return "\n".join([*definitions, results.receive(scope, call)])


def fori_loop(scope: Scope) -> str:
    carry, name, inner = _Tree.draw(scope, _CARRIES), scope.name("turn"), _function(scope)
    size = scope.choose(["n", "m", "", ""])
    ends = f"{scope.choose('01')}, {size}" if size else fill(scope, "{int}, {int}", depth=1)
    counter = inner.declare(INT, Role.FIXED, size)
    parameters, opening = carry.unpack(inner)
    header = f"def {name}({counter}, {', '.join(parameters)})"
    definition = suite(header, opening, _statements(inner), f"return {carry.next(inner)}")
    call = f"rc.fori_loop({ends}, {name}, ({carry.fresh(scope)}))"
    return f"{definition}\n{carry.receive(scope, call)}"


def while_loop(scope: Scope) -> str:
    carry, names = _Tree.draw(scope, _CARRIES), [scope.name("goes_on"), scope.name("turn")]
    limit, definitions = fill(scope, scope.choose(["{int}", "{size:a}", "4"]), depth=0), list[str]()
    for name in names:
        inner = _function(scope)
        counter = inner.declare(INT, Role.FIXED)
        parameters, opening = carry.unpack(inner)
        if definitions:
            lines = [_statements(inner), f"return {counter} + 1, {carry.next(inner)}"]
        else:
            lines = [f"return {counter} < {limit}" + fill(inner, " and {test}") * scope.one_in(2)]
        definitions += [suite(f"def {name}({counter}, {', '.join(parameters)})", opening, *lines)]
    call = f"rc.while_loop({listed(names)}, (0, {carry.fresh(scope)}))"
    return "\n".join([*definitions, carry.receive(scope, call, f"{scope.declare(INT)}, {{}}")])


def scan(scope: Scope) -> str:
    """Its function writes to nothing outside, as the plain scan calls it even for no rows."""
    carry, name, inner = _Tree.draw(scope, _CARRIES), scope.name("step"), _function(scope)
    inner.writes_outer = False
    size, other = scope.choose([("n", "m"), ("m", "n")])
    rows = [scope.choose([SCALAR, other]) for _ in range(scope.choose([1, 2]))]
    xs = [fill(scope, "{array}", size + row * (row != SCALAR), depth=1) for row in rows]
    items = [inner.declare(row, Role.FIXED) for row in rows]
    parameters, opening = carry.unpack(inner)
    lines = [
        f"{listed(parameters)} = carry",
        opening,
        f"{listed(items)} = rows",
        _statements(inner),
    ]
    y = scope.choose([SCALAR, other])
    value = fill(inner, "{scalar}") if y == SCALAR else fill(inner, "{array}", y)
    definition = suite(f"def {name}(carry, rows)", *lines, f"return ({carry.next(inner)}), {value}")
    call = f"rc.scan({name}, ({carry.fresh(scope)}), ({listed(xs)}))"
    if y != SCALAR and size == "m":
        ys = scope.name("ys")
        return f"{definition}\n{carry.receive(scope, call, f'({{}}), {ys}')}\n" + (
            f"{scope.declare('nm')} = {ys}.T"
        )
    stacked = scope.declare(size if y == SCALAR else "nm")
    return f"{definition}\n{carry.receive(scope, call, f'({{}}), {stacked}')}"


def associative_scan(scope: Scope) -> str:
    type = scope.choose([*SHAPES, "nm", RAGGED])
    axis = scope.choose([0, 1, -1] if type == "nm" else [0, -1])
    mode = scope.choose(["pointwise", "pointwise", "generic"])
    options = f"axis={axis}, reverse={scope.one_in(3)}, combine_mode={mode!r}"
    if type == RAGGED or scope.one_in(2):
        above = fill(scope, "np.where(q > {scalar}, q, p)", depth=0)
        function = f"lambda p, q: {scope.choose([*_COMBINATIONS, above])}"
        call = f"rc.associative_scan({function}, {fresh(scope, type)}, {options})"
        return f"{scope.declare(type)} = {call}"
    # Composes the maps `t -> a * t + b`, modulo a prime.
    function = "lambda p, q: (p[0] * q[0] % 5, (q[0] * p[1] + q[1]) % 5)"
    xs = fill(scope, "({array} % 4 + 1, {array} % 5)", type, depth=1)
    call = f"rc.associative_scan({function}, {xs}, {options})"
    return f"{scope.declare(type)}, {scope.declare(type)} = {call}"
