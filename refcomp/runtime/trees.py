"""The names of `refcomp.trees`, for programs that import them from here."""

from refcomp.trees import register_pytree, tree_map

__all__ = ["register_pytree", "tree_map"]
