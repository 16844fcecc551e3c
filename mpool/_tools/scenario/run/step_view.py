"""`mpool replay --steps`: each step, the calls that it made, and the pools that it changed."""

import sys
from itertools import groupby
from weakref import WeakKeyDictionary

from leakcheck._spi import counted, format_size
from mpool._api.pool import Pool
from mpool._tools.common.terminal import say
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.parser import text_of
from mpool._tools.scenario.steps.cursor import Cursor

_MARGIN = " " * 9
_last_shown: WeakKeyDictionary[Pool, str] = WeakKeyDictionary()


def show(cursor: Cursor, step: Step) -> None:
    say(f"{step.line or '':>5}", text_of(step))
    for (target, call), heard in groupby(cursor.calls(), lambda each: (each.target, each.call.name)):
        sizes = [each.call.nbytes for each in heard]
        amount = f" {format_size(sum(sizes))}" * any(sizes) + f" in {len(sizes):,} calls" * (len(sizes) > 1)
        say(_MARGIN, f"-> {target} {call}{amount}")
    if cursor.raised:
        say(_MARGIN, f"raised {cursor.raised.names[0]}")
    sessions = list(cursor.machine.sessions.items())
    for name, session in sessions:
        for pool in list(session.runtime.pools.values()):
            # The table itself, since `stats` does deferred work, and watching must not change the replay.
            table = pool._cache.table
            state = f"{pool.state}, {counted(table.regions, 'region')}, {format_size(table.nbytes)}"
            if _last_shown.get(pool) != state:
                _last_shown[pool] = state
                say(_MARGIN, f"{pool.name}{f' of {name}' * (len(sessions) > 1)}: {state}")
    sys.stdout.flush()  # The next step may crash.
