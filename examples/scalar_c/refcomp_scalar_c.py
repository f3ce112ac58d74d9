"""A whole back end for refcomp: plain scalar C, built by `cc` and called through ctypes."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from refcomp import kit

TYPES: dict[kit.DType, str] = {
    np.dtype("bool"): "bool",
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
    **{np.dtype(f"int{bits}"): f"int{bits}_t" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"uint{bits}_t" for bits in (8, 16, 32, 64)},
}

FUNCTIONS = {
    "sqrt": "sqrt", "exp": "exp", "log": "log", "power": "pow",
    "sin": "sin", "cos": "cos", "arctan": "atan",
}  # fmt: skip

OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "/",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
    "equal": "==", "not_equal": "!=", "left_shift": "<<", "right_shift": ">>",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}  # fmt: skip

PREAMBLE = """\
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#define BITCAST(From, To, x) ((union { From from; To to; }){x}.to)"""


def expression(value: kit.Expression) -> str:
    c_type = TYPES[value.dtype]
    match value:
        case kit.Variable(name):
            return name
        case kit.Number(number):
            # The greatest uint64 and the least int64 can only be spelled as unsigned.
            suffix = "u" if isinstance(number, int) and abs(number) >= 2**63 else ""
            return f"({c_type}){number}{suffix}"
        case kit.Load(pointer, index):
            return f"{pointer.name}[{expression(index)}]"
        case kit.Call(function, (a, b)) if function in OPERATORS:
            return f"({expression(a)} {OPERATORS[function]} {expression(b)})"
        case kit.Call(function, operands):
            suffix = "f" if c_type == "float" else ""
            return f"{FUNCTIONS[function]}{suffix}({', '.join(map(expression, operands))})"
        case kit.Select(condition, a, b):
            return f"({expression(condition)} ? {expression(a)} : {expression(b)})"
        case kit.Cast(operand):
            return f"({c_type}){expression(operand)}"
        case kit.Bitcast(operand):
            return f"BITCAST({TYPES[operand.dtype]}, {c_type}, {expression(operand)})"


def declaration(variable: kit.Variable) -> str:
    return f"{TYPES[variable.dtype]} {'*' if variable.is_pointer else ''}{variable.name}"


def lines(body: Iterable[kit.Statement], indent: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case kit.Comment(text):
                yield f"{indent}// {text}"
            case kit.Let(variable, value):
                yield f"{indent}{declaration(variable)} = {expression(value)};"
            case kit.Set(variable, value):
                yield f"{indent}{variable.name} = {expression(value)};"
            case kit.Store(pointer, index, value):
                yield f"{indent}{pointer.name}[{expression(index)}] = {expression(value)};"
            case kit.For(kit.Variable(i), count, inner):
                yield f"{indent}for (int64_t {i} = 0; {i} < {expression(count)}; {i}++) {{"
                yield from lines(inner, indent + "    ")
                yield f"{indent}}}"


def write(function: kit.Function) -> str:
    parameters = ", ".join(map(declaration, function.parameters))
    heading = f"void {function.name}({parameters}) {{"
    return "\n".join([heading, *lines(function.body, "    "), "}"])


# As in NumPy, integers wrap, each float operation rounds, and any two pointers may overlap.
FLAGS = ["-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]


def build(source: str) -> ctypes.CDLL:
    compiler = shlex.split(f"{os.environ.get('CC') or 'cc'} {os.environ.get('CFLAGS', '-O2')}")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "kernels.so")
        command = [*compiler, *FLAGS, "-x", "c", "-", "-o", path, "-lm"]
        try:
            subprocess.run(command, input=source, text=True, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = f"The C compiler failed: {getattr(error, 'stderr', None) or error}"
            raise kit.RefcompError(cause, "Set CC to GCC or Clang.") from None
        return ctypes.CDLL(path)


def load(source: str, functions: Sequence[kit.Function]) -> list[kit.Routine]:
    library = build(source)
    routines: list[kit.Routine] = []
    for function in functions:
        routine = library[function.name]
        routine.restype = None
        routine.argtypes = [
            ctypes.c_void_p if each.is_pointer else np.ctypeslib.as_ctypes_type(each.dtype)
            for each in function.parameters
        ]
        routines.append(routine)
    return routines


EMITTER = kit.Backend(
    dtypes=TYPES,
    functions=[getattr(np, name) for name in FUNCTIONS],
    preamble=PREAMBLE,
    write=write,
    load=load,
)
