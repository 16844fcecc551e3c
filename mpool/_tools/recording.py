"""MPOOL_RECORD=FILE. The recorder itself is imported only by a program that asks for it."""

import os

from mpool._api.runtime_state import RuntimeState
from mpool._state.context import Observer


def recorder_for(runtime: RuntimeState) -> Observer | None:
    if not (pattern := os.environ.get("MPOOL_RECORD")):
        return None
    from mpool._tools.scenario.record.recorder import Recorder

    return Recorder(runtime, pattern)
