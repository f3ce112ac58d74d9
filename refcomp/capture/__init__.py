"""From a Python function and its arguments to a graph, and the guards under which it holds.

The function's AST is interpreted. The one rule: the program never holds a mutable object from
outside, only a stand-in for it, so whatever it reads is recorded as an input or a guard.
"""
