"""A fuzzer of whole NumPy programs.

`strategies.programs()` draws them, `Program.check` judges one, and `campaign.fuzz` runs many.
Those are straight lines with fixed sizes. `control` draws programs that branch, loop and resize.
"""
