"""Starts a garbage collection at each allocation of a load or a fork's clean-up, while dead entries await it.

Before Python 3.12 a collection can start inside `dict.copy` or `list(dict.items())`, and its callbacks change the dict.
"""

import gc
import itertools
import sys

from btl._core import fork
from memory import counting
from mpool._transport.gate import gates


class Owner:
    def forget(self):
        pass


# A copy takes its short cut only if most of a dict's entries are in use.
LIVE_GATES = [gates().of(counting()) for _ in range(200)]


def load():
    garbage = [gates().of(counting()) for _ in range(3)]
    garbage.append(garbage)
    component = counting()
    return lambda: gates().of(component)


def clean_up():
    garbage = [Owner() for _ in range(3)]
    for owner in garbage:
        fork.forget_in_children(owner, owner.forget)
    garbage.append(garbage)
    return fork.in_each_child[0]


def collect_in_call(point, allocation):
    calls = itertools.count()

    def profile(frame, event, argument):
        if event == "c_call" and next(calls) == point:
            gc.set_threshold(gc.get_count()[0] + allocation)
            gc.enable()

    return profile


gc.freeze()  # This keeps each collection short.
for point, allocation in itertools.product(range(4), range(-4, 8)):
    gc.disable()
    gc.collect()
    action = {"load": load, "fork": clean_up}[sys.argv[1]]()
    # An object that comes from a free list starts no collection.
    spares = [({}, (number, number)) for number in range(3000)]
    sys.setprofile(collect_in_call(point, allocation))
    action()
    sys.setprofile(None)
    del spares
print("done")
