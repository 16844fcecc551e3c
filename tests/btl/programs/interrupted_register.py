"""Opens one kind of device on native/interrupting.c and registers with it, while that library raises SIGINT."""

import ctypes
import signal
import sys

import btl
from btl._transports.verbs import VerbsDevice

signal.signal(signal.SIGINT, signal.default_int_handler)
path, kind = sys.argv[1:]
library = ctypes.CDLL(path)
OPEN = {
    "library": lambda: btl.from_library(path).open()[0],
    "functions": lambda: btl.from_status_functions("c", library.pin, library.unpin).open()[0],
    "verbs": lambda: VerbsDevice("verbs", 0),
}
try:
    OPEN[kind]().register(btl.Request(4096, 4096, btl.Access.ALL))
except KeyboardInterrupt:
    print("interrupted")
