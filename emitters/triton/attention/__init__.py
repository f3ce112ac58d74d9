"""Attention and its gradient as Triton kernels. `writer.py` puts the other files together."""
