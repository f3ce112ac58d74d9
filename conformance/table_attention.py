"""The table's attention, against `conformance.plain`. The operands are the rows of q, k and v."""

from numpy.random import Generator

from conformance.dtypes import FLOATS, FULL_FLOATS, KINDS, Array, DType
from conformance.operands import Shape, arrays
from conformance.ops import Op
from conformance.table_transforms import DERIVATIVE

_ATTEND = """
        def attend(x, y, z):
            def score_mod(score, b, h, q, kv):
                return {}

            def mask_mod(b, h, q, kv):
                return {}

            mask = rc.create_block_mask(mask_mod, None, None, len(x), len(y), 16)
            return rc.flex_attention(x[None, None], y[None, None], z[None, None], score_mod, mask)

        return {}
        """
_PLAIN, _BIASED = (
    "score",
    "np.tanh(score) + np.append(z.max(1, initial=0), 0)[kv] - abs(q - kv) / 8",
)
_CAUSAL, _WINDOW = "len(y) - kv >= len(x) - q", "(q > kv) & (q - kv < 20)"


def _near_zero(random: Generator, dtype: DType, shape: Shape) -> Array:
    return random.uniform(-1, 1, shape).astype(dtype)


def attention(
    name: str, score: str, mask: str, queries: int, keys: int, symbolic: bool = False
) -> Op:
    code, operands = (
        _ATTEND.format(score, mask, "attend(x, y, z)"),
        arrays((queries, 9), (keys, 9), (keys, 5), fill=_near_zero),
    )
    return Op(code, operands, DERIVATIVE, FLOATS, KINDS[:1], name, "", symbolic, needs_axis=True)


ATTENTION = (
    attention("causal attention", _PLAIN, _CAUSAL, 37, 53),
    attention("attention with a bias, in a window", _BIASED, _WINDOW, 53, 53),
    attention("attention of one query", _BIASED, _CAUSAL, 1, 300),
    attention("attention with symbolic lengths", _BIASED, _CAUSAL, 21, 37, symbolic=True),
    Op(
        _ATTEND.format(_PLAIN, _CAUSAL, "attend(x, y[(kept := y.sum(1) > 0)], z[kept])"),
        arrays((7, 3), (40, 3), (40, 2), fill=_near_zero),
        DERIVATIVE,
        FULL_FLOATS,
        KINDS[:1],
        "attention to the keys that a mask picks",
        needs_axis=True,
    ),
    Op(
        _ATTEND.format(_BIASED, _WINDOW, "rc.vjp(attend, x, y, z)[1](x[None, None, :, :2] / 4)"),
        arrays((18, 3), (18, 3), (18, 2), fill=_near_zero),
        DERIVATIVE,
        FULL_FLOATS,
        KINDS[:1],
        "vjp of attention",
        needs_axis=True,
    ),
)
