"""The marker for a library's own machinery."""


class Opaque:
    """Searches for what holds a handle never look inside one of these: they are not the program's."""

    __slots__ = ()
