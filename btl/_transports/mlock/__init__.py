"""The mlock transport: it pins pages and moves no data, and works wherever io_uring is blocked."""
