"""Works out what the ledger's records mean: which are leaks, of what kind, and what holds them."""
