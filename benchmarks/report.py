"""The tables that end a run, and the plot."""

import statistics
from dataclasses import dataclass

from contenders import PEERS


@dataclass
class Timing:
    seconds: float
    page_faults: int  # in one call
    limit: tuple[float, str] = (0.0, "")  # the least seconds that the CPU allows, and why


@dataclass(frozen=True)
class Row:
    name: str
    ours: Timing
    over_numpy: float
    over_peer: float
    peer: str
    peer_faults: int

    @property
    def share(self):
        return self.ours.limit[0] / self.ours.seconds


def rows(timings):
    for name, timed in timings.items():
        if ours := timed.get("refcomp"):
            peer = min((p for p in PEERS if p in timed), key=lambda p: timed[p].seconds, default="")
            numpy, best = (timed.get(other, Timing(0, 0)) for other in ("numpy", peer))
            ratios = (other.seconds / ours.seconds for other in (numpy, best))
            yield Row(name, ours, *ratios, peer, best.page_faults)


def program_table(found):
    def ratios(*values):
        return "".join(f"{f'{x:.2f}x' if x else '-':>12}" for x in values)

    yield f"{'program':20}{'refcomp ms':>12}{'NumPy':>12}{'faster peer':>12}{'its faults':>18}"
    for row in found:
        share = f"{row.share:5.0%} of {row.ours.limit[1]}" if row.share else ""
        yield (
            f"{row.name:20}{1000 * row.ours.seconds:12.4f}{ratios(row.over_numpy, row.over_peer)}"
            f"  {row.peer:6}{row.peer_faults:10} {share}"
        ).rstrip()
    # A mean over only some of the programs would not be comparable with the other.
    columns = zip(*((row.over_numpy, row.over_peer) for row in found))
    means = (all(column) and statistics.geometric_mean(column) for column in columns)
    yield f"{'geometric mean':32}{ratios(*means)}"


def size_table(sizes):
    """A star marks a time above 1.1 times NumPy's plus 2 µs."""
    powers = sorted({power for row in sizes.values() for power in row})
    yield f"{'elements':20}" + "".join(f"{f'1e{power} ':>9}" for power in powers)
    for name, row in sizes.items():
        cells = {
            power: f"{numpy / ours:.2f}{'*' if ours > 1.1 * numpy + 2e-6 else ' '}"
            for power, (ours, numpy) in row.items()
        }
        yield f"{name:20}" + "".join(f"{cells.get(power, ''):>9}" for power in powers)


def plot(found, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    found = sorted(found, key=lambda row: row.over_peer)
    figure = Figure(figsize=(9, 1 + len(found) / 5), layout="constrained")
    speed, share = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    names = [row.name for row in found]
    speed.barh(names, [row.over_peer - 1 for row in found], left=1)
    speed.axvline(1, color="black", linewidth=0.8)
    speed.set(xscale="log", xlabel="Times as fast as the faster of torch.compile and jax.jit")
    speed.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    speed.margins(y=0.01)
    for limit, colour in {"memory": "tab:blue", "FLOP": "tab:orange"}.items():
        shares = [100 * row.share * (row.ours.limit[1] == limit) for row in found]
        share.barh(names, shares, color=colour, label=limit)
    share.set(xlabel="Per cent of the measured limit")
    share.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
