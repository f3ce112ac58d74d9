"""The grammar of expressions, as templates.

In a template `{array:ab}` is an array with these axes, where `a` and `b` are the sizes `n` and `m`
in some order, and `{size:a}` is one of those. Holes that end in the same digit get the same text.
`T` is the program's dtype. Only a `term` is added up, which is what keeps sums exact.
"""

import re

from conformance.fuzz.builder import Rejected
from conformance.fuzz.control.scope import INT, RAGGED, SCALAR, Grammar, Scope

_HOLE = re.compile(r"\{([a-z]+)(\d?)(?::([ab]+))?\}")

_ELEMENTWISE = (
    "({array} + {array})",
    "({array} - {array})",
    "({array} + {scalar})",
    "({array} - {int})",
    "({array} * {array} % 7)",
    "(({array} * 2 + {scalar}) % 11)",
    "(-{array})",
    "np.maximum({array}, {array})",
    "np.where({array} > {scalar}, {array}, {array})",
    "{place}.copy()",
    "np.full_like({place}, {scalar})",
)
_VECTORS = (
    "(np.arange({size:a}, dtype=T) % 5)",
    "np.ones({size:a}, T)",
    "np.take({array:ab}, {index:b}, axis=1)",
    "{array:ab}.argmax(1).astype(T)",
    "{term:ab}[:, {slice}].sum(1, dtype=T)",
    "({term:ab}[:, {slice1}] @ ({array:b}[{slice1}] % 3))",
    "np.append({place:a}, {scalar})[1:].copy()",
    "np.cumsum({term:a}, dtype=T)",
    "{term:ab}.sum(1, dtype=T)",
    "{term:ba}.sum(0, dtype=T)",
    "{array:ab}.max(1, initial=-9)",
    "({term:ab} @ ({array:b} % 3))",
    "np.concatenate([{place:a}[{int1} :], {place:a}[: {int1}]])",
    "{place:b}[np.arange({size:a}) % {size:b}]",
)
_MATRICES = (
    "({array:a}[:, None] + {array:b})",
    "({array:ab} - {array:b})",
    "(np.outer({array:a}, {array:b}) % 5)",
    "np.broadcast_to({array:b}, ({size:a}, {size:b})).copy()",
    "np.vstack([{place:ab}[{int1} :], {place:ab}[: {int1}]])",
    "np.stack([{term:ab}, {term:ab}], 1).sum(1, dtype=T)",
    "np.zeros(({size:a}, {size:b}), T)",
    "np.cumsum({term:ab}, axis=0, dtype=T)",
    "np.cumsum({term:ab}, axis=1, dtype=T)",
    "({array:ba}.reshape({size:a}, {size:b}) + 1)",
    "({place1:ab} - {place1:ab}.max(1, keepdims=True, initial=0))",
)
_FORMS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    SCALAR: (
        (
            "({scalar} + {scalar})",
            "({scalar} - {int})",
            "({scalar} * {scalar} % 7)",
            "{place:a}[{index:a}]",
            "{place:a}[{index:a}]",
            "{place:ab}[{index:a}, {index:b}]",
            "({term:a}.sum(dtype=T) % 13)",
            "({term:ab}.sum(dtype=T) % 13)",
            "{array:a}.max(initial=-9)",
            "({term:a} @ ({array:a} % 3) % 13)",
            "(({ragged} % 7).sum(dtype=T) % 13)",
            "{ragged}.min(initial=9)",
            "T({int})",
        ),
        ("({scalar} if {test} else {scalar})", "({scalar} or {scalar})", "max({scalar}, {scalar})"),
    ),
    INT: (
        (
            "({int} + {int})",
            "({int} - {int})",
            "({int} + 1)",
            "({int} // 2)",
            "({int} % 3)",
            "({int} % -3)",
            "({int} // -2)",
            "({int} // (abs({int}) + 1))",
            "({size:a} - 2 * {int})",
            "(-{int})",
            "({int} & 3)",
            "({int} + ({int} < {int}))",
            "({int} * {int} % 5)",
            "min({int}, {int})",
            "max({int}, {int})",
            "abs({int})",
            "len({ragged})",
        ),
        (
            "int({scalar} % 5)",
            "int({place:a}[{index:a}])",
            "({array:a} > {scalar}).sum().item()",
            "int(np.count_nonzero({array:a}))",
            "int({place:a}.argmax())",
            "({int} if {test} else {int})",
            "({int} and {int})",
        ),
    ),
    "test": (
        ("{int} < {int}", "{int} % 2 == 0", "{int} == {int}", "0 <= {int} < {size:a}", "{int} > 2"),
        (
            "{scalar} > {scalar}",
            "{scalar} > 0",
            "{scalar} % 2 == 0",
            "bool({scalar} % 3)",
            "{place:a}[{index:a}] > 0",
            "({array:a} > 3).any()",
            "np.all({array:a} != {scalar})",
            "({test} and {test})",
            "({test} or {test})",
            "(not {test})",
        ),
    ),
    # A new vector, of a size that no other variable is known to have.
    RAGGED: (
        (
            "({place:a}[1:] - {place:a}[:-1])",
            "({place:a}[{slice1}] + {place:a}[{slice1}])",
            "({place:a}[{slice}] * 2)",
            "{place:ab}[{index:a}, {slice}].copy()",
            "{place:ab}[{slice}, {slice}].flatten()",
            "np.concatenate([{array:a}, {array:b}])",
            "np.stack([{array:a}, {array:a}], 1).ravel()",
            "np.arange({int} % 9, dtype=T)",
            "np.arange({int}, {int}, 2).astype(T)",
            "np.arange({int}, {int}, -3).astype(T)",
            "np.full(abs({int}) % 20, {scalar})",
            "({place:a}[{slice}][{slice}] - 1)",
            "({place:a}[: {size:a} // 2 * 2].reshape(-1, 2)[:, 1] + 1)",
            "np.array_split({array:a}, 3)[1].copy()",
            "np.split({array:a}, [{int}, {int}])[1].copy()",
            "np.concatenate([{ragged}, {ragged}])",
            "(np.outer({ragged}, {ragged}) % 3).sum(0, dtype=T)",
            "({ragged1}[::-1] - {ragged1})",
            "({ragged}[{slice}] + 1)",
            "({ragged} - {scalar})",
            "np.cumsum({ragged} % 3, dtype=T)",
        ),
        (
            "{array:a}[{mask:a}]",
            "{place:a}[{mask:a}]",
            "{place:ab}[{mask:ab}]",
            "({place:a}[{mask1:a}] + {place:a}[{mask1:a}])",
            "{term:ab}[{mask:a}].sum(1, dtype=T)",
            "{place:ab}[:, {mask:b}].flatten()",
            "np.nonzero({array:a})[0].astype(T)",
            "np.nonzero({mask:ab})[1].astype(T)",
            "{place:a}[np.flatnonzero({mask:a})]",
            "{place:ab}[np.where({mask:ab})]",
            "np.argwhere({mask:ab}).ravel().astype(T)",
            "{place:ab}[{mask:a}, {index:b}]",
            "{ragged1}[{ragged1} > 0]",
        ),
    ),
    "mask": (("{array} > 0", "{array} % 2 == 0", "{place} < {scalar}", "{place} > {place}"), ()),
    "term": (("{place}", "{place}", "({array} % 7)"), ()),
    "slice": (
        (":{int}", ":{int}", "{int}:", "{int}:", "{int}:{int}", "{int}::2", "{int}::-1")
        + (
            "1:-1",
            "::2",
            "::-3",
            ":{int}:-2",
            "{int1}:{int1} + 2",
            "{int}:{int}:-1",
            "-{int}:",
            "{int}:{int}:3",
        ),
        (),
    ),
}
WHOLE_NUMBERS = Grammar(_FORMS, _ELEMENTWISE, _VECTORS, _MATRICES)


def fill(scope: Scope, template: str, shape: str = "", depth: int = 2) -> str:
    """A hole without axes takes `shape`, which also says what `a` is."""
    first = shape[:1] or scope.choose("nnm")
    sizes = str.maketrans("ab", "nm" if first == "n" else "mn")
    repeated: dict[str, str] = {}
    depth = min(depth, int("{test}" in template)) if scope.is_terse else depth

    def text(hole: re.Match[str]) -> str:
        kind, digit, axes = hole.groups()
        if not digit or hole[0] not in repeated:
            own = (axes or "").translate(sizes) or shape
            repeated[hole[0]] = _hole(scope, kind, own, scope.random.randint(0, depth))
        return repeated[hole[0]]

    return _HOLE.sub(text, template)


def fresh(scope: Scope, type: str, depth: int = 2) -> str:
    """A value of this type that shares no variable's memory."""
    if type in (SCALAR, INT):
        return _hole(scope, type, "", scope.random.randint(1, depth))
    if type == RAGGED:
        return _compound(scope, RAGGED, depth)
    grammar = scope.grammar
    forms = grammar.elementwise + (grammar.vectors if len(type) == 1 else grammar.matrices)
    return fill(scope, scope.choose(forms), type, depth - 1)


def _hole(scope: Scope, kind: str, shape: str, depth: int) -> str:
    match kind:
        case "size":
            return shape
        case "index":
            return _index(scope, shape, depth)
        case "place":
            return _place(scope, shape)
        case "array":
            return fresh(scope, shape, depth) if depth else _place(scope, shape)
        case "mask" | "term":
            return fill(scope, scope.choose(scope.grammar.forms[kind][0]), shape, depth)
        case "int" if not depth and scope.one_in(4):
            return scope.choose("0123")
        case "int" | "scalar" | "ragged" if not depth:
            try:
                return scope.readable(kind).name
            except Rejected:
                if kind == SCALAR:
                    return "T(1)"
    return _compound(scope, kind, depth)


def _compound(scope: Scope, kind: str, depth: int) -> str:
    by_size, by_value = scope.grammar.forms[kind]
    forms = by_size + by_value * scope.by_value * (2 if kind == "test" else 1)
    if not depth:  # or the expression might never end
        forms = tuple(form for form in forms if f"{{{kind}" not in form)
    return fill(scope, scope.choose(forms), depth=max(depth - 1, 0))


def _place(scope: Scope, shape: str) -> str:
    """A variable, or a view of one."""
    if len(shape) == 1 and scope.one_in(6):
        return fill(scope, "{place:ba}[{index:b}]", shape, depth=0)
    variable = scope.readable(shape, shape[::-1])
    return f"{variable}{'.T' * (variable.type != shape)}{'[::-1]' * scope.one_in(8)}"


def _index(scope: Scope, size: str, depth: int) -> str:
    """Mostly in range, so that most calls go on."""
    counters = [each for each in scope.variables if each.indexes == size]
    if counters and not scope.one_in(5):
        return scope.choose(["{}"] * 4 + ["{} - 1", "-1 - {}", "{} // 2"]).format(counters[-1])
    forms = ["0", "-1", "{size} - 1", "{size} // 2", *["{int} % {size}"] * 6, "{int}"]
    if scope.by_value and depth:
        forms += ["{place}.argmin()", "int({scalar}) % {size}"] * 2
    return fill(scope, scope.choose(forms), size, max(depth - 1, 0))
