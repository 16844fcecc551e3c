"""The package's one handle on the C library.

Each module declares the prototypes of the functions that it calls, so a function that an old libc lacks stops only
the transport that needs it. `import btl` does not import this module, since ctypes is slow to load.
"""

import ctypes

libc = ctypes.CDLL(None, use_errno=True)
