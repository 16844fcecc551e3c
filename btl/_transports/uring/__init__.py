"""The uring transport: regions are io_uring fixed buffers, which really move data."""
