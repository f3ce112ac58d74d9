"""Cuts a script down for as long as it still shows a difference, and writes it."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import itertools
import linecache
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import CellType, FrameType, FunctionType
from typing import Any

import numpy as np

from refcomp.capture.overlap import address
from refcomp.errors import Location, VerificationError
from refcomp.ir.types import Array, is_bfloat16
from refcomp.runtime import cache
from refcomp.runtime.transforms import Transformed
from refcomp.verify import memory
from refcomp.verify.blame import traced_by
from refcomp.verify.oracle import Walk
from refcomp.verify.script import Names, Script, script_for
from refcomp.verify.trial import ENDING, Trial, nothing_compiled

REDUCTION_SECONDS = 30.0
PLAIN_SECONDS = 2.0  # a candidate that takes NumPy longer is taken to be endless
INNER_CALLS = 3  # each costs a compilation
LONGEST_INLINE = 40  # elements; more go in a file
_SIZES = (1, 2, 3, 5, 9, 17, 33)  # one past each width of a vector

_HEAD = '''"""Raises VerificationError for as long as refcomp differs from NumPy on this."""

import numpy as np

import refcomp as rc
from refcomp.verify import compared
'''
_LOAD = '\ndata = dict(np.load(__file__.removesuffix(".py") + ".npz"))\n'
_serials = itertools.count()


@dataclass(frozen=True)
class _Case:
    tree: ast.Module
    arrays: dict[str, Array]
    on_device: dict[str, str]

    def render(self) -> tuple[str, dict[str, Array]]:
        """The text below the imports, and the arrays that it takes from `data`."""
        used = _names(self.tree)
        arrays, lines = {k: x for k, x in self.arrays.items() if k in used}, list[str]()
        names, data = list(arrays), dict[str, Array]()

        def dense(name: str, x: Array, device: str | None) -> str:
            dtype = "ml_dtypes.bfloat16" if is_bfloat16(x.dtype) else f"np.{x.dtype.name}"
            if 0 < x.size <= LONGEST_INLINE and x.flags.c_contiguous and np.isfinite(x).all():
                text = f"np.array({x.tolist()}, {dtype})"
            else:
                data[f"_{name}"] = np.array(x.view("u2") if is_bfloat16(x.dtype) else x)
                text = f"data['_{name}']" + f".view({dtype})" * is_bfloat16(x.dtype)
            return f"rc.to_device({text}, {device!r})" if device else text

        for low, high, members in memory.overlapping(list(arrays.values())):
            name, first = names[members[0]], arrays[names[members[0]]]
            device = self.on_device.get(name)
            if len(members) == 1 and _is_dense(first):
                lines.append(f"{name} = {dense(name, first, device)}")
                continue
            under = memory.bytes_under(first, low, high)
            under = under if under.size % first.itemsize else under.view(first.dtype)
            lines.append(f"{name}_memory = {dense(name, under, device)}")
            for view, x in ((names[k], arrays[names[k]]) for k in members):
                start, dtype = address(x) - low, repr(x.dtype.name)
                lines.append(
                    f"{view} = {name}_memory.restride({start}, {x.shape}, {x.strides})"
                    if device
                    else f"{view} = np.ndarray({x.shape}, {dtype}, {name}_memory, {start}, "
                    f"{x.strides})"
                )
        fixed = [k for k in names if not arrays[k].flags.writeable and k not in self.on_device]
        lines += [f"{name}.flags.writeable = False" for name in fixed]
        imports = [s for s in self.tree.body if isinstance(s, ast.Import)]
        rest = [s for s in self.tree.body if s not in imports]
        parts = [*map(ast.unparse, imports), *lines, ast.unparse(ast.Module(rest, []))]
        return "\n" + "\n".join(parts) + "\n", data


def _is_dense(x: Array) -> bool:
    return bool(x.flags.c_contiguous or x.flags.f_contiguous)


def _names(tree: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}


def inner_calls(trial: Trial, line: Location, names: Names) -> list[Script | None]:
    """The first few calls of the helper that `line` is in, as the plain run makes them."""
    scripts: list[Script | None] = []
    forwards: list[Callable[[], Any]] = []  # a gradient runs no helper, but its function does

    def watch(frame: FrameType, *_: Any) -> None:
        code, given = frame.f_code, frame.f_locals
        if code is Transformed.__call__.__code__ and given["self"].rule == "grad":
            plain = given["self"].__wrapped__
            forwards.append(functools.partial(plain, *given["args"], **given["kwargs"]))
        is_there = (code.co_filename, code.co_name) == (line.file, line.function)
        if is_there and code.co_name != trial.captured.graph.name and len(scripts) < INNER_CALLS:
            cells = tuple(CellType(given.get(name)) for name in code.co_freevars)
            helper = FunctionType(code, frame.f_globals, closure=cells)
            args = [given.get(name) for name in code.co_varnames[: code.co_argcount]]
            named = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
            scripts.append(script_for(helper, args, {k: given.get(k) for k in named}, names))

    if not trial.on_device:  # there the plain run sees copies on the host
        with traced_by(watch), nothing_compiled():
            trial.observe(trial.plain)
            if forwards:
                trial.observe(lambda *_, **__: forwards[0]())
    return scripts


def write_script(
    starts: list[list[Script | None]],
    options: dict[str, Any],
    ending: tuple[str, str],
    folder: str | None,
) -> tuple[Path | None, str]:
    """The file, and a sentence on it, from the first series of calls that shows a difference.

    `ending` is how NumPy's call and the compiled one ended.
    """
    deadline = time.monotonic() + REDUCTION_SECONDS
    cases = (_joined(list(filter(None, calls)), options) for calls in starts if all(calls))
    case = next((each for each in cases if _differs(each, ending, None)), None)
    if case is None:
        return None, (
            "No script was written: a function has no source, or the difference does not show in "
            "a copy of the program."
        )
    case = _reduced(case, lambda each: _differs(each, ending, deadline), deadline)
    try:
        path = _save(*case.render(), folder or cache.folder() / "verify")
    except OSError as error:
        return None, f"The script could not be written: {error}"
    partly = f" (reduced as far as {REDUCTION_SECONDS:g} seconds allowed)"
    return path, f"A script that shows it{partly * (time.monotonic() > deadline)}: {path}"


def _joined(scripts: list[Script], options: dict[str, Any]) -> _Case:
    settings = "".join(f", {name}={value!r}" for name, value in options.items())
    start = ast.parse(f"compiled = compared({scripts[-1].function}{settings})").body
    body, defined = list[ast.stmt](), set[str]()
    for each in scripts:
        body += [s for s in each.definitions if ast.dump(s) not in defined]
        defined.update(map(ast.dump, each.definitions))
        body += [*each.calls[:-1], *start * (each is scripts[0]), each.calls[-1]]
    arrays = {name: x for each in scripts for name, x in each.arrays.items()}
    on_device = {name: device for each in scripts for name, device in each.on_device.items()}
    return _Case(ast.Module(body, []), arrays, on_device)


def _differs(case: _Case, ending: tuple[str, str], deadline: float | None) -> bool:
    """Whether the script shows a difference, of the same kind if that was one of exceptions."""
    file, limit = f"reduced_{next(_serials)}.py", time.monotonic() + PLAIN_SECONDS

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != file and frame.f_code is not Walk.walk.__code__:
            return None
        if time.monotonic() > limit:
            raise _Endless
        return watch

    def run(case: _Case, **replaced: Any) -> None:
        text, data = case.render()
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        namespace = {"__name__": "__main__", "data": data}
        exec(_HEAD, namespace)
        exec(compile(text, file, "exec", dont_inherit=True), namespace | replaced)

    try:
        if deadline:  # plain first, since most edits break it, and some leave a loop endless
            raising = contextlib.suppress(*[Exception] * (ending[0] != "returns"))
            with traced_by(watch), nothing_compiled(), raising:
                run(replace(case, on_device={}), compared=lambda function, **_: function)
        run(case)
    except VerificationError as error:
        if ending[0] == ending[1]:
            return not error.cause.startswith(ENDING)
        return error.cause.startswith(f"{ENDING}: {ending[1]}, but {ending[0]} in")
    except (Exception, SystemExit, _Endless):
        pass
    finally:
        linecache.cache.pop(file, None)
    return False


class _Endless(BaseException):
    pass


def _reduced(case: _Case, differs: Callable[[_Case], bool], deadline: float) -> _Case:
    """Each kind of edit in turn. After one that holds, the next of its kind is tried."""
    tried, has_changed = set[str](), True
    while has_changed:
        has_changed, case = False, _swept(case)
        for edits in (_with_fewer_statements, _with_smaller_arrays, _with_simpler_expressions):
            position = 0
            while edit := next(itertools.islice(edits(case), position, None), None):
                if time.monotonic() > deadline:
                    return case
                candidate = _swept(edit())
                sizes = [(x.shape, hash(x.tobytes())) for x in candidate.arrays.values()]
                key = f"{ast.dump(candidate.tree)}{sizes}"
                if key not in tried and differs(candidate):
                    case, has_changed = candidate, True
                else:
                    position += 1
                tried.add(key)
    return case


def _swept(case: _Case) -> _Case:
    """Without the definitions, the outside variables and the arrays that nothing names."""
    used = _names(case.tree)

    def is_used(statement: ast.stmt) -> bool:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                return name in used
            case ast.Assign(targets=[ast.Name(id=name)]):
                return name in used
            case ast.Import(names=[ast.alias(name=name)]):
                return name.partition(".")[0] in {*used, "ml_dtypes"}
        return True

    if len(body := list(filter(is_used, case.tree.body))) < len(case.tree.body):
        return _swept(replace(case, tree=ast.Module(body, [])))
    return replace(case, arrays={name: x for name, x in case.arrays.items() if name in used})


Edits = Iterator[Callable[[], _Case]]


def _with_smaller_arrays(case: _Case) -> Edits:
    """Axes of one length are cut alike: all of them, or those at one place from the end."""

    def cut(length: int, place: int | None, part: slice) -> _Case:
        arrays = list(case.arrays.values())
        alone = {ks[0] for *_, ks in memory.overlapping(arrays) if len(ks) == 1}
        for k, x in enumerate(arrays):
            is_cut = (n == length and place in (None, a) for a, n in enumerate(x.shape, -x.ndim))
            index: Any = (*(part if each else slice(None) for each in is_cut), ...)
            view = x[index]
            arrays[k] = view.copy("K") if k in alone and _is_dense(x) else view
            arrays[k].flags.writeable = x.flags.writeable
        return replace(case, arrays=dict(zip(case.arrays, arrays)))

    axes = {(n, a) for x in case.arrays.values() for a, n in enumerate(x.shape, -x.ndim)}
    for length in sorted({n for n, _ in axes}, reverse=True):
        places = [None, *sorted(a for n, a in axes if n == length)]
        halves = length // 2, length // 2 + 1
        parts = [*map(slice, [*_SIZES, *halves]), *(slice(-n, None) for n in (1, *halves))]
        for place, part in itertools.product(places, parts):
            if 0 < len(range(length)[part]) < length:
                yield functools.partial(cut, length, place, part)


def _edited(case: _Case, node: ast.AST, **fields: Any) -> Callable[[], _Case]:
    """What makes a copy with these fields of one node replaced."""

    def edit() -> _Case:
        changed = copy.copy(node)
        vars(changed).update(fields)
        if node is case.tree:
            return replace(case, tree=changed)  # type: ignore[arg-type]
        return replace(case, tree=copy.deepcopy(case.tree, {id(node): changed}))

    return edit


def _with_fewer_statements(case: _Case) -> Edits:
    for node, field in itertools.product(ast.walk(case.tree), ("body", "orelse")):
        block = getattr(node, field, None)
        if not isinstance(block, list) or all(isinstance(s, ast.Pass) for s in block):
            continue
        for width in (w for w in (64, 16, 4, 1) if w <= len(block)):
            for k in reversed(range(0, len(block), width)):
                rest = block[:k] + block[k + width :]
                yield _edited(case, node, **{field: rest or [ast.Pass()] * (field == "body")})
        for k, statement in enumerate(block):
            match statement:
                case ast.If() | ast.For() | ast.While() | ast.With() | ast.Try():
                    for inner in filter(None, (statement.body, getattr(statement, "orelse", []))):
                        yield _edited(case, node, **{field: block[:k] + inner + block[k + 1 :]})
                case ast.Assign(targets=[ast.Name(id=old)], value=value) if node is not case.tree:
                    for new in sorted(_names(value) - {"np", "rc"}):  # stands in for the result
                        later = _renamed(block[k + 1 :], old, new)
                        yield _edited(case, node, **{field: block[:k] + later or [ast.Pass()]})


def _renamed(block: list[ast.stmt], old: str, new: str) -> list[ast.stmt]:
    block = copy.deepcopy(block)
    for node in ast.walk(ast.Module(block, [])):
        if isinstance(node, ast.Name) and node.id == old:
            node.id = new
    return block


def _with_simpler_expressions(case: _Case) -> Edits:
    """An operand in the place of an operation, or one item fewer."""
    for node in ast.walk(case.tree):
        for field, given in ast.iter_fields(node):
            items = given if isinstance(given, list) else [given]
            for k, item in enumerate(items):
                for part in _operands(item):
                    new = [*items[:k], part, *items[k + 1 :]] if items is given else part
                    yield _edited(case, node, **{field: new})
        if isinstance(node, ast.Tuple | ast.List | ast.Dict):
            fields = ("keys", "values") if isinstance(node, ast.Dict) else ("elts",)
            for k in range(len(getattr(node, fields[0]))):
                rest = {f: getattr(node, f)[:k] + getattr(node, f)[k + 1 :] for f in fields}
                yield _edited(case, node, **rest)


def _operands(node: Any) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=a, right=b) | ast.IfExp(body=a, orelse=b):
            return [a, b]
        case ast.UnaryOp(operand=a) | ast.Subscript(value=a, ctx=ast.Load()):
            return [a]
        case ast.Call(func=ast.Name(id="compiled" | "compared")):
            return []
        case ast.Call(func=ast.Attribute(value=a), args=given) if not _names(a) <= {"np", "rc"}:
            return [a, *given]
        case ast.Call(args=given):
            return given
    return []


def _save(text: str, data: dict[str, Array], folder: str | Path) -> Path:
    """In a new folder, so that no file is ever replaced."""
    os.makedirs(folder, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="difference-", dir=folder), "reduced.py")
    try:
        if data:
            np.savez(path.with_suffix(".npz"), **data)  # type: ignore[arg-type]
        path.write_text(_HEAD + _LOAD * bool(data) + text, encoding="utf-8")
    except OSError:
        shutil.rmtree(path.parent, ignore_errors=True)
        raise
    return path
