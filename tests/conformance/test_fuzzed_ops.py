from itertools import islice
from random import Random

import pytest

from conformance.fuzz.campaign import distinct
from conformance.fuzz.control import programs as control
from conformance.fuzz.custom import with_ops, with_state
from conformance.fuzz.strategies import programs
from conformance.fuzz.transforms import programs as transformed


def judge(drawn, count, op, emitter="c"):
    for program in islice((x for x in drawn if x.source.count(f"{op}(") > 1), count):
        finding = program.check(emitter)
        assert finding.verdict.is_allowed, f"{finding}\n{program}"


def test_straight_programs_with_ops_that_write():
    judge((with_ops(program) for _, program in distinct(programs(5000), 0)), 10, "op_assign")


def test_programs_with_control_flow_and_ops():
    random, families = Random(0), list(control.FAMILIES) * 99
    drawn = (with_ops(control.draw(random, family, 500, 2000)) for family in families)
    judge(drawn, 5, "op_assign")


def test_transformed_programs_with_ops():
    random, kinds = Random(0), transformed.TRANSFORMS * 9
    drawn = (with_ops(transformed.draw(random, kind, 2000), writes=False) for kind in kinds)
    judge(drawn, 4, "through_op")


def test_programs_with_state_and_draws():
    random, families = Random(1), list(control.FAMILIES) * 99
    drawn = (with_state(control.draw(random, family, 500, 2000)) for family in families)
    judge(drawn, 8, "rng.integers")


def test_programs_with_a_users_kernel():
    pytest.importorskip("triton")
    drawn = (with_ops(program, kernels=True) for _, program in distinct(programs(500), 0))
    judge(drawn, 4, "through_kernel", "triton")
