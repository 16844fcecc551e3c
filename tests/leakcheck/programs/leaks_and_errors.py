"""Makes leaks and errors. The test adds a last line, which ends the process suddenly."""

import resource

import handmade

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
first, second = handmade.Writer(), handmade.Writer()
first.make(7)
first.finalize()
for _ in range(3000):
    second.make(1)
for _ in range(3):
    second.scope.error("invalid-free", "Invalid free()", site=second.ledger.named_site("f"))
