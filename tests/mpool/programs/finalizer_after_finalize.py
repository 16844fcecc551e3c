"""Collects a Holder after its runtime has been finalized."""

import gc

from holder import Holder

import mpool
from memory import counting

with mpool.Runtime([counting()], report=None) as runtime:
    Holder(runtime).cycle.keep = gc.disable()
del runtime
gc.collect()
