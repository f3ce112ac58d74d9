"""A fuzzer of programs whose sizes change from call to call, and which branch and loop on values.

A statement here may run many times or never, so it cannot be tried as it is added. Programs are
well typed by construction, and hold only whole numbers. `calls` then keeps those calls in which
NumPy stays small enough to be exact. `campaign.fuzz` runs many.
"""
