"""Simple statements, and blocks of statements."""

from conformance.fuzz.builder import Rejected, require
from conformance.fuzz.control.expressions import fill, fresh
from conformance.fuzz.control.scope import INT, RAGGED, SCALAR, SHAPES, Role, Scope, Variable

TYPES = (SCALAR, SCALAR, INT, RAGGED, *SHAPES)
# `@` is the target. A source of `=` is a new array, as NumPy's overlapping copies are undefined.
_WRITES = (
    "@ += {array}",
    "@ -= {scalar}",
    "@ %= 5",
    "@[...] = {array} % 9",
    "@[{slice}] = {scalar}",
    "@[{slice1}] += {place}[{slice1}]",
    "@[{slice1}] = {place}[{slice1}] + 1",
    "@[1:] = @[:-1]",
    "@[1:-1] = (@[2:] + @[:-2]) % 7",
    "@[{index:a}] = {scalar}",
    "@[{index:a}] += {scalar}",
    "@[{slice}][{slice}] += 1",
    "@[:{int1}] = @[:{int1}][::-1] + 1",
    "np.add.at(@, np.arange({size:b}) % {size:a}, 1)",
    "np.subtract({array}, {scalar}, out=@)",
)
_VECTOR_WRITES = (
    "@[{index:a}] = {scalar}",
    "@[{index1:a}], @[{index2:a}] = @[{index2:a}], @[{index1:a}]",
)
_MATRIX_WRITES = (
    "@[{index:a}, {index:b}] = {scalar}",
    "@[{index:a}] = {array:b} + 1",
    "@[:, {index:b}] -= {array:a}",
    "@[{index:a}, {slice1}] += {place:b}[{slice1}]",
    "@[{index1:a}, : {index1:a}] = {scalar}",
)
_WRITES_BY_VALUE = (
    "@[{mask}] = {scalar}",
    "@[{mask}] += 1",
    "@[{mask1}] = {place}[{mask1}] - 1",
    "@[np.nonzero({mask})] = {scalar}",
)
_RAGGED_WRITES = (
    "@ += {scalar}",
    "@[{slice}] = {scalar}",
    "@[1:] -= @[:-1]",
    "@[{int}] = {scalar}",
)


def block(scope: Scope, count: int) -> str:
    """Each variable that it declares has an effect on an older one."""
    known, lines = len(scope.variables), list[str]()
    while len(lines) < count:
        before = len(scope.variables)
        try:
            lines.append(scope.choose(scope.statements)(scope))
        except Rejected:
            del scope.variables[before:]
    totals = [v for v in scope.rebindable() if v.type == SCALAR and v in scope.variables[:known]]
    for variable in scope.variables[known:] if totals else ():
        total = scope.choose(totals)
        lines.append(f"{total} = ({total} + {_digest(scope, variable)}) % 23")
    return "\n".join(lines)


def _digest(scope: Scope, variable: Variable) -> str:
    if not variable.is_array:
        return variable.name
    forms = ["{0}.sum(dtype=T)", "({0} % 5).cumsum(dtype=T).max(initial=0) + {0}[::2].sum(dtype=T)"]
    return scope.choose(forms).format(variable)


def define(scope: Scope) -> str:
    type = scope.choose(TYPES)
    value = fresh(scope, type)
    return f"{scope.declare(type)} = {value}"


def rebind(scope: Scope) -> str:
    target = scope.choose(scope.rebindable())
    value = fresh(scope, target.type)
    if target.type == RAGGED:
        forms = [value, f"{target}[1:] + 1"]
        forms += [f"{target}[{target} % 3 > 0]"] * scope.by_value
        return f"{target} = {scope.choose(forms)}"
    forms = ["{0} = {1}", "{0} = ({0} + {1}) % 17", "{0} = {1} - {0}"]
    return scope.choose(forms + ["{0} += {1}"] * (not target.is_array)).format(target, value)


def write(scope: Scope) -> str:
    target = scope.writable(*SHAPES, RAGGED)
    if target.type == RAGGED:
        return fill(scope, _spelled(scope, scope.choose(_RAGGED_WRITES), target), depth=1)
    forms = _WRITES + (_VECTOR_WRITES * 2 if len(target.type) == 1 else _MATRIX_WRITES * 2)
    form = scope.choose(forms + _WRITES_BY_VALUE * scope.by_value)
    return fill(scope, _spelled(scope, form, target), target.type, depth=1)


def _spelled(scope: Scope, form: str, target: Variable) -> str:
    # `v += 1` would make an outer name local to a nested function.
    is_outer = target in scope.variables[: scope.outer]
    return form.replace("@", f"{target}[...]" if is_outer and form[:2] == "@ " else target.name)


def copy_over(scope: Scope) -> str:
    target = scope.writable(*SHAPES)
    source = scope.readable(target.type)
    require(source is not target and Role.VIEW not in (source.role, target.role))
    return fill(scope, f"{target}[{{slice1}}] = {source}[{{slice1}}]", depth=0)


def snapshot(scope: Scope) -> str:
    """A copy that a compiler would like to elide, or a number that shares a register."""
    source = scope.readable(*TYPES)
    value = f"{source}.copy()" if source.is_array else source.name
    alike = [each for each in scope.rebindable() if each.type == source.type]
    target = scope.choose(alike) if alike and scope.one_in(2) else scope.declare(source.type)
    return f"{target} = {value}"


def swap(scope: Scope) -> str:
    first = scope.choose(scope.rebindable())
    alike = [each for each in scope.rebindable() if each.type == first.type]
    require(len(alike) > 1)
    names = scope.random.sample(alike, scope.random.randint(2, min(len(alike), 3)))
    for each in names:
        each.is_shared = any(other.is_shared for other in alike)
    return f"{listed(names)} = {listed(names[1:] + names[:1])}"


def view(scope: Scope) -> str:
    """Declare a view, or move one."""
    base = scope.choose([each for each in scope.variables if each.type in SHAPES])
    forms = {"[{slice}]": RAGGED, "[::-1]": base.type, "": base.type}
    if len(base.type) == 2:
        forms = {"[{index:a}]": "m", "[:, {index:b}]": "n", "[{index:a}, {slice}]": RAGGED}
    form, type = scope.choose(list(forms.items()))
    value = fill(scope, base.name + form, base.type, depth=1)
    base.is_shared = True
    if (movable := [v for v in scope.rebindable(Role.VIEW) if v.type == type]) and scope.one_in(2):
        return f"{scope.choose(movable)} = {value}"
    return f"{scope.declare(type, Role.VIEW)} = {value}"


def narrow(scope: Scope) -> str:
    target = scope.choose([each for each in scope.rebindable(Role.VIEW) if each.type == RAGGED])
    return f"{target} = {target}[{fill(scope, scope.choose(['1:', ':-1', '{int}:']), depth=0)}]"


def risky_index(scope: Scope) -> str:
    """An index that is out of range in some calls, between two writes."""
    target = scope.writable("n", "m")
    forms = ["@[{int}] = {scalar}", "@[{int}]", "@[np.array([0, 1]) + {int}] += 1"]
    template = f"@[::2] += 1\n{scope.choose(forms)}\n@[1::2] -= 1".replace("@", target.name)
    return fill(scope, template, depth=1)


def listed(items: list[Variable] | list[str]) -> str:
    """The inside of a tuple."""
    return ", ".join(map(str, items)) + "," * (len(items) == 1)
