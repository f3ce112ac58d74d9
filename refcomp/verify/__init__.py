"""`rc.compile(fn, verify=True)`. Start at `function.py`. Nothing else in refcomp needs this."""

from refcomp.verify.function import compared

__all__ = ["compared"]
