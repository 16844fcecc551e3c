"""`broken_teardown.py FAULT ARGUMENTS...` is the mpool command, with one fault put into its teardown."""

import ctypes
import sys

from leakcheck._api.scope import Scope
from mpool._api import teardown
from mpool._tools import command
from mpool._transport import gate


def skips_orphaned_pools():
    """The founding bug."""
    teardown.LoadedComponent._caches = lambda self: [pool.cache for pool in self.pools if pool.ports]


def unloads_before_closing():
    leave = gate.Gate.leave

    def unload_and_leave(self, *arguments):
        self._component.unload()
        leave(self, *arguments)

    gate.Gate.leave = unload_and_leave


def unloads_after_a_failed_deregister():
    """Only an injected fault can show this one. Either of the two guards would prevent it."""
    gate.Gate.stay_loaded = lambda self: None
    teardown._has_claimed_region = lambda cache: False


def hides_failures():
    Scope.failure = lambda self, text: None


def crashes_on_a_pool_that_lost_its_module():
    """Only some orders show this one."""
    refuse = teardown.LoadedComponent.refuse_new_work

    def crash_or_refuse(self):
        if not self.context.is_finalized and any(
            p.cache.gate.device.active_ports and not p.ports for p in self.pools
        ):
            ctypes.string_at(0)
        refuse(self)

    teardown.LoadedComponent.refuse_new_work = crash_or_refuse


globals()[sys.argv[1]]()
sys.exit(command.main(sys.argv[2:]))
