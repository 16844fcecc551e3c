"""Transports made from the user's own code: a pair of Python functions, or a library written against btl.h."""
