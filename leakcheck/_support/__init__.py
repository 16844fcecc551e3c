"""The lowest layer: helpers that know nothing of ledgers or findings."""
