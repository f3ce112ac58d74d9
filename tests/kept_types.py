"""For mypy alone: a compiled function keeps its type. An ignore that is not needed is an error."""

from typing import assert_type

import refcomp as rc


@rc.compile
def bare(x: float, *, count: int = 1) -> list[float]:
    return [x] * count


@rc.compile(backend="c")
def with_options(x: float) -> bool:
    return x > 0


class Model:
    @rc.compile
    def method(self, x: float) -> bool:
        return x > 0


def calls() -> None:
    assert_type(bare(1.0, count=2), list[float])
    assert_type(with_options(1.0), bool)
    assert_type(bare.stats.compiles, int)
    assert_type(Model().method(1.0), bool)
    bare("one")  # type: ignore[arg-type]
    with_options()  # type: ignore[call-arg]
    Model().method("one")  # type: ignore[arg-type]
