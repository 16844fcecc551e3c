"""Your own register and deregister pair behind the cache. A dict stands in for your library's table."""

import numpy

import btl
import mpool

table = {}


def register(request):
    table[key := object()] = request.address, request.nbytes
    return key


with mpool.Runtime([btl.from_functions("mine", register, table.pop)]) as runtime:
    pool, array = runtime.pool(), numpy.ones(1024)
    for _ in range(100):
        with pool.register(array) as registration:
            assert registration.key in table  # Send registration.nbytes from registration.address here.
    print(f"{pool.stats().misses} miss, {pool.stats().hits} hits")
