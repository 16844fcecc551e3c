"""Withdraws a name and stops the service in a process that can no longer import, as after a change of user."""

import sys

import btl

job = {"job": "job", "secret": "s" * 16}
service = btl.NameServer(btl.Simulated("fabric"), port=0, **job)
client = btl.NameClient(port=service.port, **job)
sys.meta_path.clear()
client.withdraw("key", timeout=5)
service.close()
try:
    client.lookup("key", timeout=0.05)
except btl.TransportError as error:
    print(error)
