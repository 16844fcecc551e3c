"""The ways in: mpool.h, the compiled methods of the public classes, their handles, and fork."""
