"""Checks that a forked child drops its copy of a name server, and can still use the parent's."""

import os

import btl

job = {"job": "job", "secret": "s" * 16}
service = btl.NameServer(btl.Simulated("fabric"), port=0, **job)
if not os.fork():
    is_closed = service._listener.fileno() == -1
    service.close()
    btl.NameClient(port=service.port, **job).publish("closed", bytes([is_closed]))
    os._exit(0)
os.wait()
assert btl.NameClient(port=service.port, **job).lookup("closed", timeout=5) == b"\1"
