"""Heaps of blocks in registered chunks: growing, freeing and reporting misuse. The kernels do the placing."""
