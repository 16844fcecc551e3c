"""`broken_teardown.py FAULT ARGUMENTS...` is the mpool command, with one fault put into its teardown."""

import ctypes
import sys

from leakcheck._api.scope import Scope
from mpool import _cli, _gate, _teardown


def skips_orphaned_pools():
    """The founding bug."""
    _teardown.Attachment._caches = lambda self: [pool._cache for pool in self.pools if pool._ports]


def unloads_before_closing():
    leave = _gate.Gate.leave

    def unload_and_leave(self, *arguments):
        self._component.unload()
        leave(self, *arguments)

    _gate.Gate.leave = unload_and_leave


def unloads_after_a_failed_deregister():
    """Only an injected fault can show this one."""
    _gate.Gate.stay_loaded = lambda self: None


def hides_failures():
    Scope.failure = lambda self, text: None


def crashes_on_a_pool_that_lost_its_module():
    """Only some orders show this one."""
    refuse = _teardown.Attachment.refuse_new_work

    def crash_or_refuse(self):
        if not self.context.is_finalized and any(p.device.active_ports and not p._ports for p in self.pools):
            ctypes.string_at(0)
        refuse(self)

    _teardown.Attachment.refuse_new_work = crash_or_refuse


globals()[sys.argv[1]]()
sys.exit(_cli.main(sys.argv[2:]))
