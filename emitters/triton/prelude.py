"""What the text of every kernel can name: these imports, and the `@triton.jit` helpers below.

This file is executed, not imported, so that the interpreter can be given its own `libdevice`.
"""

import triton  # noqa: F401
import triton.language as tl  # noqa: F401
from triton.language.extra import libdevice  # noqa: F401
