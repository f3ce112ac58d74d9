"""The two pictures of a program, as SVG."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from html import escape

from refcomp.ir import ops
from refcomp.runtime.page.listings import Linker
from refcomp.schedule.loops import Apply, Buffer, Combining, Role, statements
from refcomp.schedule.memory_plan import lifetimes
from refcomp.schedule.program import Allocate, Launch, Program, Repeat, all_steps
from refcomp.schedule.traffic import Work, accesses, as_traced, lines_of, title_of
from refcomp.shapes.affine import Size
from refcomp.shapes.guesses import typical

_MOST_STEPS = 400
_WIDTH, _HEIGHT, _COLUMN, _ROW = 214, 52, 234, 84  # of a box, and of its cell
_CHARACTERS = 32  # that fit in a box
_CHART_WIDTH, _CHART_HEIGHT, _MARGIN = 620, 180, 70


@dataclass(eq=False)
class _Box:
    step: Work
    is_repeated: bool
    after: list[_Box] = field(default_factory=list)
    given: dict[str, None] = field(default_factory=dict)  # the inputs that it reads
    gives: dict[str, None] = field(default_factory=dict)  # and what it writes for the caller
    row: int = 0
    x: float = 0


def _boxes(program: Program) -> list[_Box]:
    """Each follows the last step that wrote what it touches."""
    loops = (x for x in all_steps(program.steps) if isinstance(x, Repeat))
    repeated = {id(step) for loop in loops for step in all_steps(loop.body)}
    boxes = [_Box(x, id(x) in repeated) for x in all_steps(program.steps) if isinstance(x, Work)]
    writers: dict[Buffer, _Box] = {}
    for box in boxes:
        touched = list(accesses(box.step))
        box.after = list(dict.fromkeys(writers[x] for x, *_ in touched if x in writers))
        box.row = 1 + max((each.row for each in box.after), default=-1)
        for buffer, is_written, _ in touched:
            if buffer.role is Role.INPUT or (is_written and buffer.role is Role.OUTPUT):
                (box.gives if is_written else box.given)[buffer.name or "out"] = None
        writers |= {buffer: box for buffer, is_written, _ in touched if is_written}
    return boxes


def fused_graph(program: Program, linker: Linker) -> str:
    boxes = (every := _boxes(program))[:_MOST_STEPS]
    if not boxes:
        return "<p>No kernel is launched.</p>"
    rows = defaultdict(list)
    for box in boxes:
        rows[box.row].append(box)
    most = max(map(len, rows.values()))
    for _, row in sorted(rows.items()):
        row.sort(key=lambda box: sum(x.x for x in box.after) / max(len(box.after), 1))
        for k, box in enumerate(row):
            box.x = _COLUMN * (k + (most - len(row) + 1) / 2) + _MARGIN
    parts = [_edge(each, box) for box in boxes for each in box.after]
    parts += [_drawn(box, linker) for box in boxes]
    rest = f" Only the first {_MOST_STEPS} of {len(every)} are shown." * (len(every) > _MOST_STEPS)
    legend = "Blue is a fused kernel and orange a library call. A dashed one is in a loop."
    return f"<p>{legend}{rest}</p>" + _svg(_COLUMN * most + 2 * _MARGIN, _ROW * len(rows), parts)


def _edge(source: _Box, target: _Box) -> str:
    """One that skips rows bends round them."""
    top, bottom = source.row * _ROW + _HEIGHT + 4, target.row * _ROW + 4
    bend = 0.0 if target.row - source.row == 1 else _WIDTH * (0.85 if source.row % 2 else -0.85)
    controls = f"{source.x + bend},{top + 20} {target.x + bend},{bottom - 20}"
    return f'<path class="edge" d="M{source.x},{top} C{controls} {target.x},{bottom}"/>'


def _drawn(box: _Box, linker: Linker) -> str:
    step, y = box.step, box.row * _ROW + 4
    launch = step if isinstance(step, Launch) else getattr(step, "epilogue", None)
    done = dict.fromkeys(map(_operation, statements(launch.kernel.body) if launch else ()))
    memory = ", ".join(box.given) + f" → {', '.join(box.gives)}" * bool(box.gives)
    texts = title_of(step), " ".join(filter(None, done)), memory.strip()
    kind = ("kernel" if isinstance(step, Launch) else "library") + " repeated" * box.is_repeated
    labels = (
        f'<text x="{box.x}" y="{y + 15 + 15 * k}">{escape(_shortened(text))}</text>'
        for k, text in enumerate(filter(None, texts))
    )
    whole = escape("\n".join([*filter(None, texts), *map(str, lines_of(step))]))
    return (
        f'<g class="{kind}" {linker.attribute(lines_of(step))}><title>{whole}</title><rect rx="6" '
        f'x="{box.x - _WIDTH / 2}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}"/>'
        f"{''.join(labels)}</g>"
    )


def _operation(statement: object) -> str:
    if isinstance(statement, Combining):
        return statement.combine.__name__
    is_plain = isinstance(statement, Apply) and not isinstance(statement.op, ops.Bitcast)
    return statement.op.name if is_plain else ""  # type: ignore[attr-defined]


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"


def memory_over_time(program: Program, linker: Linker) -> str:
    """A bar for each step, as high as the temporaries that are alive in it."""
    steps, spans = list(all_steps(program.steps)), lifetimes(program.steps)
    for k, step in enumerate(steps):  # one that grows is kept to the end
        if isinstance(step, Allocate) and step.buffer.role is Role.TEMPORARY:
            spans.setdefault(step.buffer, (k, len(steps)))
    changes = [0] * (len(steps) + 2)
    for buffer, (first, last) in spans.items():
        changes[first] += (nbytes := _number(buffer.size) * buffer.dtype.itemsize)
        changes[last + 1] -= nbytes
    alive, bars = 0, []
    for step, change in zip(steps, changes):
        alive += change
        bars += [(step, alive)] if isinstance(step, Work) else []
    if not (peak := max((nbytes for _, nbytes in bars), default=0)):
        return "<p>No temporary is stored.</p>"
    width, floor, parts = min(_CHART_WIDTH / len(bars), 60), _CHART_HEIGHT + 10, []
    for k, (step, nbytes) in enumerate(bars):
        height = _CHART_HEIGHT * nbytes / peak
        parts.append(
            f'<g class="bar" {linker.attribute(lines_of(step))}><title>{escape(title_of(step))}: '
            f'{nbytes:,} bytes</title><rect x="{_MARGIN + k * width:.2f}" y="{floor - height:.1f}" '
            f'width="{0.9 * width:.2f}" height="{height:.1f}"/></g>'
        )
    for y, text in ((14, _amount(peak)), (floor, "0")):
        parts.append(f'<text x="{_MARGIN / 2}" y="{y}">{text}</text>')
    parts.append(f'<path class="axis" d="M{_MARGIN - 2},10 V{floor} h{len(bars) * width:.0f}"/>')
    legend = "The temporaries that are alive in each step, from the first to the last."
    return f"<p>{legend}</p>" + _svg(_MARGIN + _CHART_WIDTH, floor + 6, parts)


def _number(size: Size) -> int:
    return typical(as_traced(size))


def _amount(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _svg(width: int, height: int, parts: list[str]) -> str:
    return f'<div class="wide"><svg width="{width}" height="{height}">{"".join(parts)}</svg></div>'
