"""Expressions that are smooth almost everywhere. Each function is kept well inside its domain."""

from conformance.fuzz.control.expressions import WHOLE_NUMBERS
from conformance.fuzz.control.scope import RAGGED, SCALAR, Grammar

# `@` is an operand, and every `#` in a form is the same one.
_UNARY = (
    *(f"np.{name}(@)" for name in ("sin", "cos", "tanh", "arctan", "arcsinh", "abs", "deg2rad")),
    *(f"np.{name}(np.sin(@))" for name in ("exp", "exp2", "expm1", "sinh", "cosh", "tan")),
    *(f"np.{name}(np.sin(@) / 2)" for name in ("arcsin", "arccos", "arctanh", "log1p")),
    *(
        f"np.{name}(np.cos(@) + 2.5)"
        for name in ("log", "log2", "log10", "sqrt", "cbrt", "reciprocal", "arccosh")
    ),
    "(np.sin(@) ** 3)",
    "np.square(np.tanh(@))",
    "np.clip(@, -0.7, 0.9)",
    "(np.floor(#) / 4 - #)",
    "(# / (1 + # * #))",
)
_BINARY = (
    *["(@ + @)", "(@ - @ / 2)", "(@ * np.sin(@))", "(np.tanh(@) * @)"] * 4,
    "(@ / (2 + np.cos(@)))",
    "((2 + np.sin(@)) ** np.cos(@))",
    "np.arctan2(@, 2 + np.sin(@))",
    "np.hypot(@, 2 + np.sin(@))",
    "np.copysign(@, np.cos(@))",
    "np.fmod(@, 2.1 + np.sin(@))",
    "(@ % (2.1 + np.sin(@)))",
    *(f"np.{name}(@, @)" for name in ("maximum", "minimum", "fmax", "logaddexp", "logaddexp2")),
)


def _pointwise(kind: str) -> tuple[str, ...]:
    forms = _UNARY + _BINARY
    return tuple(form.replace("@", f"{{{kind}}}").replace("#", f"{{{kind}1}}") for form in forms)


_ELEMENTWISE = (
    *_pointwise("array"),
    *["({array} * np.cos({scalar}))", "({array} + {scalar})", "{place}.copy()"] * 4,
    *["np.where({mask}, {array}, {array})", "np.where({mask}, {scalar}, {array})"] * 2,
    "np.full_like({place}, {scalar})",
    "({array} - {int} / 4)",
)
_VECTORS = (
    "{array:ab}.mean(1)",
    "{array:ba}.var(0)",
    "{array:ab}.min(1)",
    "np.cos({array:ab}).prod(1)",
    "{array:ab}.sum(1, where={mask:ab})",
    "np.cumprod(np.cos({array:a}))",
    "np.maximum.accumulate({array:a})",
    "({term:b} @ {array:ba})",
    "{array:a}[np.arange({size:a}) // 2]",
    "{array:b}[{array:ab}.argmax(1)]",
    "{array:ab}[np.arange({size:a}), {array:ab}.argmin(1)]",
    "({term:b}[{mask1:b}] @ {array:ba}[{mask1:b}])",
)
_MATRICES = (
    "np.outer({term:a}, {array:b})",
    "({term:ab} @ ({term:ba} @ {term:ab}) / 4)",
    "(np.stack([{term:ab}, {term:ab}]) @ np.outer({term:b}, {term:b})).mean(0)",
    "(np.exp({term1:ab}) / np.exp({term1:ab}).sum(1, keepdims=True))",
    "({place1:ab} - {place1:ab}.mean(0))",
    "np.cumprod(np.cos({array:ab}), axis=1)",
    "np.minimum.accumulate({array:ab}, axis=0)",
    "{array:ab}[{array:ab}.argmax(1) % {size:a}]",
    "{array:ab}[:, np.arange({size:b}) // 2]",
)
_SCALARS = (
    *_pointwise("scalar")[::2],
    *["{place:a}[{index:a}]", "{place:ab}[{index:a}, {index:b}]"] * 6,
    *["{term:a}.sum()", "np.sin({ragged}).sum()", "({term:a} @ {array:a})"] * 3,
    "{array:ab}.mean()",
    "{array:ab}.var()",
    "{array:ab}.max()",
    "np.ptp({array:a})",
    "np.cos({array:ab}).prod()",
    "np.cos({ragged}).prod()",
    "{ragged}.min(initial=9)",
    "T({int})",
)
_TESTS = (
    "{scalar} > {scalar}",
    "{scalar} > 0.1",
    "np.sin(9 * {scalar}) > 0.1",
    "{place:a}[{index:a}] > 0.1",
    "({array:a} > 1.1).any()",
    "({test} and {test})",
    "({test} or {test})",
    "(not {test})",
)
_SHARED = WHOLE_NUMBERS.forms

SMOOTH = Grammar(
    {
        **_SHARED,
        SCALAR: (_SCALARS, ("({scalar} if {test} else {scalar})", "max({scalar}, {scalar})") * 2),
        RAGGED: (_SHARED[RAGGED][0] + ("np.tanh({ragged} * {scalar})",) * 4, _SHARED[RAGGED][1]),
        "test": (_SHARED["test"][0], _TESTS),
        "mask": (("{array} > 0.1", "{place} < {scalar}", "{place} > {place}"), ()),
        "term": (("{place}", "np.sin({array})"), ()),
    },
    _ELEMENTWISE,
    (WHOLE_NUMBERS.vectors + _VECTORS) * 2,
    (WHOLE_NUMBERS.matrices + _MATRICES) * 2,
)
