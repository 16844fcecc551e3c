"""Three transports over one list of regions, of which two have a fault."""

import btl

table = []


def register(request):
    table.append(request.address)
    return len(table) - 1, request.address


def close():
    assert not table


shifts_keys = btl.from_functions("t", register, lambda key: table.pop(key[0]), close=close)
never_closes = btl.from_functions("t", register, lambda key: None, close=close)
sound = btl.from_functions("t", register, lambda key: table.remove(key[1]), close=close)
