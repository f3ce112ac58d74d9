"""A fuzzer of whole NumPy programs.

`strategies.programs()` draws them, `Program.check` judges one, and `campaign.fuzz` runs many.
"""
