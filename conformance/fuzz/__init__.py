"""A fuzzer of whole NumPy programs.

`strategies` draws them, `Program.check` judges one, and `python -m conformance.fuzz` runs many.
The files here write straight lines. `control` writes programs that branch and loop, and
`transforms` puts those under gradients and batching.
"""
