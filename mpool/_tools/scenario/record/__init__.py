"""MPOOL_RECORD: writing a program's activity down as a scenario."""
