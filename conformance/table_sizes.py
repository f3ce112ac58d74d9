"""The table's sizes that are not known when it compiles: symbolic ones, and those from the data."""

from dataclasses import replace

from conformance import operands as data
from conformance.dtypes import KINDS
from conformance.operands import MATRIX, ROW, arrays, indexed, masked
from conformance.ops import Op
from conformance.table import MEAN, one, product, small, sparse, summable, two
from conformance.tolerance import EXACT_BUT_ZEROS

SYMBOLIC = tuple(
    replace(op, symbolic=True, quick=KINDS[:1], name=f"{op.label}, resized")
    for op in (
        Op("x * y + y[:1]", two),
        Op("x.sum(0), x.max(1), x.argmin()", summable, EXACT_BUT_ZEROS),
        Op("x.mean(1)", small, MEAN),
        Op("x.cumsum(1)", small, EXACT_BUT_ZEROS),
        Op("x @ y", product((21, 19), (19, ROW)), EXACT_BUT_ZEROS),
        Op("np.concatenate([x, y]).T.reshape(-1)", two),
        Op("np.arange(x.size) // 3, np.full(x.shape, x.size)", one),
        Op("x[1:, ::2] = y[:-1, ::-2]; x", two),
        Op("x[z % len(x)]", indexed((1,))),
        Op("x + y if x.size > 16 else x * y", two),
    )
)

DATA_DEPENDENT = tuple(
    replace(op, quick=KINDS)
    for op in (
        Op("x[z], x[x > y]", masked),
        Op("x[z] = y[z]; x", masked),
        Op("x[x[:, 0] == 0].sum(0), x[x > 9].size", small, EXACT_BUT_ZEROS),
        Op("x[x > 9].max()", small),
        Op("np.nonzero(x), x[2].nonzero(), np.where(x[3])", sparse),
        Op("np.flatnonzero(x), np.argwhere(x)", sparse),
        Op("k = np.count_nonzero(x) % 5; x[:k].copy(), np.ones(k, x.dtype)", sparse),
        Op("k = np.count_nonzero(x) % 5; x[k, k:] = 0; x", arrays(MATRIX, fill=data.sparse)),
        Op(
            """
            kept = x.ravel().copy()
            while len(kept) > 4:
                kept = kept[1:][kept[1:] != kept[0]][::2].copy()
            return kept
            """,
            one,
            name="an array that shrinks in a loop",
        ),
    )
)
