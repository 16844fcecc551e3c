"""Leaves a runtime to the exit, with one handler whose stream is closed by then, and one that still works."""

import io
import logging
import sys

import mpool
from memory import counting

captured = io.StringIO()
logging.basicConfig(level=logging.INFO, handlers=map(logging.StreamHandler, (captured, sys.stdout)))
runtime = mpool.Runtime([counting()])
captured.close()
