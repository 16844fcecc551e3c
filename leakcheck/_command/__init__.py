"""The `leakcheck` command. Of the programs that it checks, only the pytest plugin imports any of this."""
