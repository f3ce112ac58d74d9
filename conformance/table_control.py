"""The table's branches and loops, whose conditions and trip counts depend on the data."""

from conformance import operands as data
from conformance.dtypes import DTYPES, KINDS, NUMBERS, DType
from conformance.operands import MATRIX, arrays
from conformance.ops import Op
from conformance.tolerance import EXACT_BUT_ZEROS

two = arrays(MATRIX, MATRIX)
small = arrays(MATRIX, fill=data.small)
# Longer than any loop that the tracer unrolls.
tall = arrays((37, 19))


def program(
    name: str, code: str, operands: data.Operands = two, dtypes: tuple[DType, ...] = DTYPES
) -> Op:
    return Op(code, operands, dtypes=dtypes, quick=KINDS, name=name)


PYTHON = (
    program(
        "if and else, both ways",
        """
        def pick(flag):
            if flag:
                return np.atleast_1d(x + y)
            return np.atleast_1d(x * y)
        flag = (x > y).any()
        return pick(flag), pick(~flag)
        """,
    ),
    program(
        "a write under a branch",
        """
        if (x > 0).any():
            x[1:] = y[:-1]
        if (y > y).any():
            y[...] = 0
        return x
        """,
    ),
    program(
        "and, or, not, in and a conditional expression",
        """
        a, b = (x > 0).any(), (x == y).all()
        return (x if a and not b else y).copy(), (x if b or 1 in y else y).copy()
        """,
    ),
    program(
        "while",
        """
        turns = 0
        while (x > 0).any():
            x -= x > 0
            turns += 1
        return x, turns
        """,
        small,
        NUMBERS,
    ),
    program(
        "for, over rows that depend on each other",
        """
        for i in range(1, len(x)):
            x[i] += x[i - 1, ::-1]
        return x
        """,
        tall,
    ),
    program(
        "break, continue and else",
        """
        kept = 0
        for row in x:
            if row[0] > row[1]:
                continue
            if kept == 9:
                break
            row[2:] = row[0]
            kept += 1
        else:
            kept = -1
        return kept
        """,
        tall,
    ),
    program(
        "return from nested loops",
        """
        for i in range(len(x)):
            for j in range(i % x.shape[1]):
                if x[i, j] > x[j, j] and i > 5:
                    return i, j
        return -1, -1
        """,
        tall,
    ),
    program(
        "arrays that swap in each turn",
        """
        a, b = np.array(x, ndmin=1), np.array(y, ndmin=1)
        for _ in range(np.count_nonzero(x) % 4 + 1):
            a, b = b, a + b
        return a.copy(), b.copy()
        """,
    ),
    program(
        "raise in a loop, after writes",
        """
        for i in range(len(x)):
            x[i] = x[0]
            if i > 20 and x[i].any():
                raise OverflowError(f"row {i}")
        return x
        """,
        tall,
    ),
    program(
        "assert and rc.check",
        """
        assert not (x > x).any(), "never"
        rc.check(np.count_nonzero(x) >= np.count_nonzero(y > y), "always")
        rc.check(x.size > 0, "when it is empty")
        return x + y
        """,
    ),
    program(
        "rc.debug_print that raises between two writes",
        """
        x += y
        rc.debug_print("{0[1000000000]}", x)
        x += y
        return x
        """,
    ),
)

HIGHER_ORDER = (
    program(
        "rc.cond, both ways",
        """
        flag, operands = (x > y).any(), (np.atleast_1d(x), y)
        return [rc.cond(p, lambda a, b: a + b, lambda a, b: a * b, operands) for p in (flag, ~flag)]
        """,
    ),
    program(
        "rc.while_loop",
        """
        start = np.int64(0), np.array(x, ndmin=1)
        return rc.while_loop(lambda n, a: (a > 0).any(), lambda n, a: (n + 1, a - (a > 0)), start)
        """,
        small,
        NUMBERS,
    ),
    program(
        "rc.fori_loop",
        "rc.fori_loop(1, len(x), lambda i, a: (a[::-1] + x[i],), (np.zeros(19, x.dtype),))",
        tall,
    ),
    program("rc.scan", "rc.scan(lambda a, row: (a + row, a * row), np.ones(19, x.dtype), x)", tall),
    Op(
        "[rc.associative_scan(lambda a, b: np.maximum(a, b), x, axis) for axis in (0, 1)]",
        arrays(MATRIX),
        EXACT_BUT_ZEROS,
        quick=KINDS,
        name="rc.associative_scan",
    ),
    program(
        "rc.associative_scan of pairs that do not commute, in reverse",
        """
        def latest(a, b):
            return np.where(b[1], b[0], a[0]), a[1] | b[1]
        return rc.associative_scan(latest, (x, x > y), axis=1, reverse=True)
        """,
    ),
    program(
        "rc.associative_scan, generic",
        """
        orders = np.argmax(x, axis=1)[:, None] * np.arange(1, 8) % 7
        return rc.associative_scan(lambda a, b: a[b], orders, combine_mode="generic")
        """,
        tall,
    ),
)
