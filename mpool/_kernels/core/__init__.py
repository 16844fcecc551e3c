"""What every kernel needs: the lock, the tables, the interval tree, the ledger's records and call sites."""
