"""Unloads a C transport behind its runtime's back, and prints the next miss's error."""

import sys

import books
import mpool

transport = books.Books(sys.argv[1]).transport
pool = mpool.Runtime([transport], cache="held").pool()
pool.register_range(4096, 1).release()
transport.unload()
try:
    pool.register_range(4096, 1)
except mpool.RegistrationError as error:
    print(error)
