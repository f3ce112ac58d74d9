"""The same kernels for Intel's GPUs: built as SPIR-V, and launched through dpctl."""
