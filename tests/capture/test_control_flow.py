"""Python's own branches and loops, on values that are only known at run time."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc

PROGRAMS = []
VECTORS = [(numbers(n, seed=seed),) for n, seed in [(40, 0), (40, 1), (40, 2), (7, 0), (9, 3)]]
MATRICES = [(numbers(n, n, seed=n),) for n in (34, 5, 6)]
INTEGERS = [(numbers(n, dtype=int, seed=seed),) for n, seed in [(35, 0), (35, 1), (6, 0), (8, 2)]]


def program(calls):
    def register(function):
        PROGRAMS.append(pytest.param(function, calls, id=function.__name__))
        return function

    return register


@program(VECTORS)
def elif_with_writes_and_returns(x):
    if x[0] > x[1] and not x[2] > 2:
        x += 1
    elif -2 < x[3] < 2 or x[4] == 0:
        return x * 3
    else:
        x[::2] = 0
    return x * 2


@program(VECTORS)
def conditional_expressions_and_boolean_values(x):
    y = x * 2 if x.sum() > 0 else -x
    return y, x[0] > 0 and x[1] > 0, x[0] or x[1], not x[2], min(x[0], x[1]), max(x[2], x[3], x[4])


@program(VECTORS)
def argument_returned_on_one_side(x):
    if x[0] > 0:
        x = x * 2
    return x, x[1:]


@program(VECTORS)
def argument_written_through_a_chosen_name(x):
    y = x if x[0] > 0 else x * 2
    y[1:3] += 100
    return x.sum(), y


@program(MATRICES)
def view_chosen_by_a_branch(a):
    row = a[0] if a[0, 0] > 0 else a[2]
    row += 1
    a[2] *= 2
    return row


@program(VECTORS)
def sizes_that_differ_between_the_sides(x):
    y = x[:2] * 1 if x[0] > 0 else np.concatenate([x, x])
    return y + 1, len(y)


@program(VECTORS)
def variable_assigned_on_one_side(x):
    if x[0] > 0:
        y = x + 1
    x += 1
    return y


@program(VECTORS)
def containers_and_objects_changed_in_a_branch(x):
    state, items, point = {"a": x * 1, "n": 0}, [x[0], x[1]], Point(x[2], 1)
    if x[0] > 0:
        state["a"], items[1] = x * 2, x[5]
        point.count += 1
    else:
        state["n"] = 3
    return state, items, point.count


@dataclass
class Point:
    value: float
    count: int


@program(VECTORS)
def nonlocal_counter(x):
    count = 0

    def visit(value):
        nonlocal count
        if value > 0:
            count += 1

    for value in x:
        visit(value)
    return count


@program(VECTORS)
def break_continue_else_and_return(x):
    total = 0
    for i in range(len(x)):
        if x[i] < -2:
            continue
        if x[i] > 2.8:
            return -i
        if total > 12:
            break
        total += 1
    else:
        total += 100
    return total


@program(VECTORS)
def while_with_else(x):
    i = 0
    while i < len(x) and x[i] < 2.5:
        x[i] += 1
        if x[i] == 0.25:
            break
        i += 1
    else:
        x[0] = 99
    return i


@program(VECTORS)
def halving_until_small(x):
    steps = 0
    while np.abs(x).max() > 0.1:
        x = x / 2
        steps += 1
    return x, steps


@program(VECTORS)
def no_turn_returns_the_argument(x):
    while x[0] > 0:
        x = x - 1
    return x


@program(VECTORS)
def endless_while_with_a_break(x):
    while True:
        y = x / 2
        error = np.abs(y - x).max()
        if error < 0.01:
            break
        x = y
    return y, error


@program(VECTORS)
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


@program(INTEGERS)
def binary_search(x):
    ordered, low, high = np.cumsum(np.abs(x)), 0, len(x)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] < 20:
            low = middle + 1
        else:
            high = middle
    return low


@program(INTEGERS)
def collatz(x):
    n, steps = abs(int(x[0])) + 20, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@program(INTEGERS)
def edit_distance(x):
    y = x[::-1][1:]
    d = np.zeros((len(x) + 1, len(y) + 1), np.int32)
    d[:, 0], d[0, :] = np.arange(len(x) + 1), np.arange(len(y) + 1)
    for i in range(1, len(x) + 1):
        for j in range(1, len(y) + 1):
            cost = 0 if x[i - 1] == y[j - 1] else 1
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + cost)
    return d[-1, -1]


@program(INTEGERS)
def sieve(x):
    is_prime = np.ones(len(x) * 3, bool)
    for i in range(2, len(is_prime)):
        if is_prime[i]:
            is_prime[i * i :: i] = False
    return np.flatnonzero(is_prime)


@program(INTEGERS)
def ranges_with_ends_from_the_data(x):
    ends, out = np.cumsum(np.abs(x) % 2), np.zeros(len(x) - 1, int)
    for row in range(len(out)):
        out[row] = x[ends[row] : ends[row + 1]].sum()
        for k in range(ends[row + 1], ends[row] - 1, -2):
            out[row] += k
    return out


@program(MATRICES)
def forward_substitution(a):
    x = np.zeros(len(a))
    for i in range(len(a)):
        x[i] = (a[i, i] - a[i, :i] @ x[:i]) % 4
    return x


@program(MATRICES)
def elimination_with_pivoting(a):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k:] = (a[k + 1 :, k:] - a[k + 1 :, k : k + 1] * a[k, k:]) % 4


@program(MATRICES)
def rows_by_enumerate_zip_and_reversed(a):
    total = np.zeros(len(a))
    for i, (row, column) in enumerate(zip(a, reversed(a.T)), 1):
        total += row * i - column
    return total


@program(MATRICES)
def previous_row_starts_as_zeros(a):
    previous = np.zeros(len(a))
    for i in range(len(a)):
        a[i] += previous
        previous = a[i]
    return previous.copy()


@program(MATRICES)
def accumulator_starts_as_a_number(a):
    total, last = 0, None
    for row in a:
        total, last = total + row, row.sum()
    return total, last


@program(VECTORS)
def names_that_start_as_one_array(x):
    r = x * 1
    p = r
    for _ in range(40):
        r -= 0.25
        p = (r + p) % 3
    return p


@program([(numbers(9), numbers(9, seed=1), steps) for steps in (0, 1, 2, 35, 36)])
def swapped_arguments(u, v, steps):
    for _ in range(steps):
        v[1:-1] = (u[:-2] + u[2:]) % 5
        u, v = v, u
    return u


@program([(numbers(9, seed=seed), numbers(9, seed=9)) for seed in range(4)])
def swapped_until_a_break(u, v):
    while True:
        v[:] = u / 2
        if np.abs(v).max() < np.abs(u[0]) / 64 + 0.02:
            break
        u, v = v, u
    v[0] = 7
    return u, v


@program(VECTORS)
def three_arrays_in_rotation(x):
    old, now, new = x * 0, x * 1, x * 2
    for _ in range(50):
        new[1:-1] = (now[2:] + now[:-2] - old[1:-1]) % 8
        old, now, new = now, new, old
    return now


@program(VECTORS)
def array_that_shrinks(x):
    rest, turns = x * 1, 0
    while len(rest) > 1:
        rest = rest[rest > rest.min()]
        turns += 1
    return rest, turns


@program(VECTORS)
def array_that_grows(x):
    kept = np.zeros(0)
    for value in x:
        if value > 0:
            kept = np.append(kept, value)
    return kept


@program(VECTORS)
def list_that_grows_is_unrolled(x):
    parts = []
    for i in range(34):
        parts.append(x[0] * i)
    return np.stack(parts)


@program(VECTORS)
def constant_that_a_later_statement_writes(x):
    at = np.zeros(1, int)
    for _ in range(40):
        x[at[0]] += 1
        at[0] = (at[0] + 2) % 5


@program(VECTORS)
def python_numbers(x):
    a, n = float(x[0]) + 4, int(x[1] * 4)
    floats = a // 0.75, a % 0.75, a**2, -a / 2, math.sqrt(a * a), math.copysign(a, -1.0)
    ints = n // 3, n % -5, n**2, -n, abs(n), n << 2, n >> 1, n & 6, n | 1, ~n, divmod(n, 4)
    return floats, ints, round(a), math.floor(a), math.ceil(a), n / 2, n in (1, 2), bool(n), n > a


@program([(numbers(40),), (np.abs(numbers(40)),), (np.abs(numbers(5)),)])
def raise_in_a_loop_keeps_the_earlier_writes(x):
    for i in range(len(x)):
        assert x[i] < 100
        if i > 3 and x[i] < 0:
            raise ValueError("negative")
        x[i] += 1


@program(
    [
        (numbers(40), np.arange(40)),
        (numbers(40), np.arange(40) * 2 - 41),
        (numbers(40), np.arange(40) * 2),
    ]
)
def bad_index_in_a_loop_keeps_the_earlier_writes(x, at):
    for i in range(len(at)):
        x[:] = np.concatenate([x[1:], x[:1]]) + 1
        x[at[i]] = i


@program([(numbers(40), n) for n in (3, 40, 41, 70)])
def counting_past_the_end(x, n):
    for i in range(n):
        x[i] += 1


@program([(np.array([n]),) for n in (0, 3)])
def division_by_a_zero_from_the_data(x):
    x += 0
    return 7 // int(x[0])


@program(VECTORS)
def one_array_under_two_names_on_both_sides(x):
    if x[0] > 0:
        a = b = x * 2
    else:
        a = b = x * 3
    a[1] = 7
    return a, b


@program(VECTORS)
def state_that_is_reached_through_a_dicts_view(x):
    def count(entries):
        if x[0] > 0:
            for _, entry in entries:
                entry["n"] += 1

    table = {"a": {"n": 0}}
    count(table.items())
    return table


@program(VECTORS)
def any_and_all_of_run_time_tests(x):
    return (
        any(x[k] > 2 for k in range(4)),
        all([x[0] > -2, x[1] < 2]),
        any(x > 2.9),
        all(k for k in []),
    )


@program([(numbers(3), n) for n in (3, 4, 40)])
def negative_powers_of_the_index(x, n):
    for i in range(n):
        x += 2**-i


@program([(np.array([1]), n) for n in (2, 3, -3, 0)])
def guard_that_is_met_inside_a_branch(x, n):
    if 0 <= int(x[0]) <= n:
        if n != 0:
            x = x * 2
    return x if n > 0 else -x


@pytest.mark.parametrize(("function", "calls"), PROGRAMS)
def test_agrees_with_numpy(function, calls, backend):
    # The interpreter takes milliseconds for each launch, so it gets the small arrays.
    is_slow = backend == "triton" and calls is not VECTORS and len(calls[0]) == 1
    same(function, *(calls[-2:] if is_slow else calls), backend=backend, dynamic=is_slow or None)


@pytest.mark.parametrize("function", [edit_distance, insertion_sort, forward_substitution, sieve])
def test_one_compilation_serves_all_sizes(function):
    shape = (lambda n: (n, n)) if function is forward_substitution else (lambda n: (n,))
    calls = [(numbers(*shape(n), dtype=int),) for n in (6, 4, 9, 11)]
    assert same(function, *calls, backend="c", dynamic=True).stats.compiles == 1


def stencil(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def test_the_code_does_not_grow_with_the_trip_count():
    sources = [rc.compile(stencil).explain(numbers(80, 80), n).source for n in (1000, 9000)]
    assert sources[0].replace("1000", "9000") == sources[1]


def steps_inside_loops(function, *args):
    text = rc.compile(function).explain(*args).graphs["scheduled"].split("\nprogram ")[1]
    return [line.split("#")[0].strip() for line in text.splitlines() if line.startswith(" " * 8)]


def test_a_stencil_swaps_its_buffers_and_copies_nothing():
    launch, swap = steps_inside_loops(stencil, numbers(80, 80), 1000)
    assert launch.startswith("stencil_map") and swap.startswith("swap")
    same(stencil, (numbers(80, 80), 35), (numbers(80, 80), 36), backend="c")


def test_swapped_arguments_are_not_copied():
    steps = steps_inside_loops(swapped_arguments, numbers(9), numbers(9), 1000)
    assert [step.split("(")[0] for step in steps] == ["swapped_argument_map"] * 2


@pytest.mark.parametrize(("function", "rank"), [(edit_distance, 1), (forward_substitution, 2)])
def test_indices_that_are_in_range_are_not_checked(function, rank):
    explained = rc.compile(function, dynamic=True).explain(numbers(*[9] * rank, dtype=int))
    assert "check" not in explained.graphs["simplified"]


def test_explain_says_why_a_loop_was_unrolled():
    (note,) = rc.compile(list_that_grows_is_unrolled).explain(numbers(3)).notes
    assert "is unrolled" in note and "A list cannot grow" in note


def test_a_message_can_hold_run_time_values(backend):
    def validate(x):
        for i in range(len(x)):
            if x[i] < 0:
                raise ValueError(f"x[{i}] of {x.shape} is {x[i]:.2f}", i)

    x = np.ones(50, np.float32)
    x[37] = -1.5
    with pytest.raises(ValueError) as caught:
        rc.compile(validate, backend=backend, dynamic=True)(x)
    assert caught.value.args == ("x[37] of (50,) is -1.50", 37)


def test_a_python_int_that_outgrows_64_bits_raises(backend):
    def power(x):
        n = 1
        for _ in range(x[0]):
            n *= 3
        return n

    compiled = rc.compile(power, backend=backend)
    assert compiled(np.array([39])) == 3**39
    with pytest.raises(OverflowError, match="64 bits"):
        compiled(np.array([40]))


def test_large_ints_in_a_short_loop_stay_exact():
    def factorial(x):
        n = 1
        for k in range(1, 41):
            n *= k
        return x / n

    def fibonacci(x):
        a, b, k = 0, 1, 0
        while k < 100:
            a, b, k = b, a + b, k + 1
        return x / a

    same(factorial, (numbers(3),))
    same(fibonacci, (numbers(3),))


def test_an_error_in_a_branch_that_is_not_taken_specialises_nothing():
    def function(x):
        return x[50] if x[0] > 100 else x[0]

    calls = [(numbers(4),), (numbers(5),), (numbers(6) + 200,)]
    assert same(function, *calls, dynamic=True).stats.compiles == 1


def test_a_python_scalar_takes_the_numpy_scalars_dtype_where_branches_join():
    compiled = rc.compile(lambda x: x[0] if x[0] > 0 else 0.5, backend="numpy")
    result = compiled(np.float32([-1]))
    assert type(result) is np.float32 and result == 0.5


def sides_of_different_dtypes(x):
    if x[0] > 0:
        y = x.astype(np.float32)  # first
    else:
        y = x + 1  # second
    return y


def a_side_that_returns_nothing(x):
    if x[0] > 0:
        return x * 2  # first
    x += 1  # second


def carry_that_changes_its_rank(x):
    y = x * 1  # first
    for _ in range(int(x[0])):
        y = y[None] * 1  # second
    return y


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (sides_of_different_dtypes, ["float32[5]", "float64[5]"]),
        (a_side_that_returns_nothing, ["float64[5]", "None"]),
        (carry_that_changes_its_rank, ["float64[1, 1, 5]", "float64[1, 1, 1, 5]"]),
    ],
)
def test_a_disagreement_shows_both_types_and_both_lines(function, types):
    cause = refusal(function, numbers(5)).cause
    assert all(each in cause for each in types)
    with open(__file__) as file:
        lines = file.read().splitlines()
    named = {lines[int(n) - 1].split("# ")[-1] for n in re.findall(r"\.py:(\d+)", cause)}
    assert named == {"first", "second"} or function is carry_that_changes_its_rank


def test_a_variable_that_disagrees_is_no_error_unless_it_is_read():
    def function(x):
        y = None
        if x[0] > 0:
            y = x * 2
            x += y
        y = 1
        return y

    same(function, *VECTORS)


def grow_a_list(x):
    history = []
    while x.sum() > 1:  # here
        x = x / 2
        history.append(x)
    return len(history)


def read_what_may_have_been_written(x):
    a = x * 1
    b = a if x[0] > 0 else x * 2
    b += 1
    return a * 1  # here


def change_a_list_that_may_be_another(x):
    a = [x, x + 1]
    b = a if x[0] > 0 else [x, x]
    a[0] = x * 5  # here
    return b[0] + 0


def advance_an_iterator_on_one_side(x):
    values = iter([1, 2])
    if x[0] > 0:
        next(values)  # here
    return next(values)


def add_to_a_set_on_one_side(x):
    seen = set()
    if x[0] > 0:  # here
        seen.add(1)
    return len(seen)


def ask_which_array_it_is(x):
    y = x if x[0] > 0 else x * 2
    return y is x  # here


def catch_a_run_time_raise(x):
    try:
        if x[0] > 0:
            raise ValueError  # here
    except ValueError:
        return 1


def change_a_list_with_two_names(x):
    if x[0] > 0:
        a = b = [x * 2]
    else:
        a = b = [x * 3]
    a[0] = x  # here
    return b


def rely_on_the_order_of_keys(x):
    table = {"a": x, "b": x * 2} if x[0] > 0 else {"b": x * 3, "a": x}  # here
    return list(table)


def write_through_what_may_be_a_copy(x):
    table = np.zeros((2, 3))
    y = table[:, ::2] * 1 if x[0] > 0 else np.zeros((2, 2), order="F")
    y.reshape(-1)[1] = 50
    return y + 0  # here


def leave_an_iterator_with_effects(x):
    calls = [0]

    def note(k):
        calls[0] += 1  # here

    for _ in map(note, [1, 2, 3]):
        if x[0] > 0:
            break
    return calls


def leave_a_generator(x):
    for k in (k for k in range(3)):  # here
        if x[k] > 0:
            break


@pytest.mark.parametrize(
    "function",
    [
        grow_a_list,
        read_what_may_have_been_written,
        change_a_list_that_may_be_another,
        advance_an_iterator_on_one_side,
        add_to_a_set_on_one_side,
        ask_which_array_it_is,
        catch_a_run_time_raise,
        leave_a_generator,
        change_a_list_with_two_names,
        rely_on_the_order_of_keys,
        write_through_what_may_be_a_copy,
        leave_an_iterator_with_effects,
    ],
)
def test_what_cannot_cross_is_refused_at_its_line(function):
    assert refusal(function, numbers(5)).location.text.endswith("# here")
