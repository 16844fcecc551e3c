"""The `leakcheck` command. A checked program never imports any of this."""
