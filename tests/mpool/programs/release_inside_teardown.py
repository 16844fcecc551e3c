"""A transport's call, made by one runtime's teardown, releases another runtime's registration."""

import mpool
from memory import FAKE, simulated

sim = simulated()
first, second = (mpool.Runtime([sim], cache="held") for _ in range(2))
first.alloc(1, permanent=True)
others = [second.pool().register_range(FAKE, 1)]
sim.before_call = lambda call: others and others.pop().release()
assert first.finalize().ok and sim.live == [] and not sim.violations
