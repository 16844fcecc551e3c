"""Turning the kernels into one object file: their decorators, their intrinsics, and the build."""
