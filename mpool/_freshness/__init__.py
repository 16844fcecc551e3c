"""Knowing where an object's bytes are, and whether the pages at an address are still the same ones."""
