"""What a Python program calls: `check`, `snapshot`, `track`, the pytest plugin, and the ledger behind them."""
