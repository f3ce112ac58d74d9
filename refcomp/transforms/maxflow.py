"""A minimum cut, by Dinic's algorithm. Importing a graph library takes longer than most cuts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

INFINITE = 1 << 200


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)  # what is left

    def connect(self, tail: Hashable, head: Hashable, capacity: int = INFINITE) -> None:
        self._room[tail][head] = self._room[tail].get(head, 0) + capacity
        self._room[head].setdefault(tail, 0)

    def sink_side(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """The vertices on the sink's side of the minimum cut that is nearest to the sink."""
        while source in (distance := self._distances_to(sink)):
            self._saturate(source, sink, distance)
        return set(distance)

    def _distances_to(self, sink: Hashable) -> dict[Hashable, int]:
        distance, queue = {sink: 0}, [sink]
        for head in queue:
            for tail in self._room[head]:
                if tail not in distance and self._room[tail][head]:
                    distance[tail] = distance[head] + 1
                    queue.append(tail)
        return distance

    def _saturate(self, source: Hashable, sink: Hashable, distance: dict[Hashable, int]) -> None:
        """Send flow along shortest paths until each of them has a full edge."""
        room, path = self._room, [source]
        ahead = {v: [w for w in room[v] if distance.get(w) == d - 1] for v, d in distance.items()}
        while path:
            if (here := path[-1]) == sink:
                edges = list(zip(path, path[1:]))
                amount = min(room[tail][head] for tail, head in edges)
                for tail, head in edges:
                    room[tail][head] -= amount
                    room[head][tail] += amount
                path = [source]
            elif not ahead[here]:
                path.pop()
            elif room[here][step := ahead[here][-1]] and (step == sink or ahead[step]):
                path.append(step)
            else:
                ahead[here].pop()
