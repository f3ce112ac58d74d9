"""The graph that every stage reads and writes: typed SSA over a small set of primitives."""
