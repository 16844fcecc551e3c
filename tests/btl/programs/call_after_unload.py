"""Calls an unloaded library through its device, which raises, and then directly, which crashes."""

import resource
import sys

import btl

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
component = btl.from_library(sys.argv[1])
device = component.open()[0]
raw = device._reg
component.unload()
for call, argument in (device.register, btl.Request(4096, 4096, 0)), (device.deregister, btl.Key()):
    try:
        call(argument)
    except btl.TransportError as error:
        print(error, flush=True)
raw(None, None, None)
