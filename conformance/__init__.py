"""Judges an emitter against plain NumPy: `python -m conformance --emitter NAME`.

`conformance.table` lists the ops, and `conformance.fuzz`, part of which needs hypothesis, writes
whole programs. Both hand their functions to `conformance.judge`.
"""
