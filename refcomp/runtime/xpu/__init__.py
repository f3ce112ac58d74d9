"""Intel's devices through dpctl: a queue, memory and arrays."""
