"""The shipped transports, with one module or folder each. No transport imports another.

nixl/ and simulated/ cannot be selected by name, since they are made from the caller's arguments.

To add one:

1. Write a device and a component in a new module here. verbs.py is an example that drives a C library, with
   the base classes of common/fabric.py. mlock/ is one that needs only the kernel, with those of common/shipped.py.
2. Add its line to `SHIPPED` below, and its module to the contract "btl's transports are independent" in
   pyproject.toml.
3. If users construct it with options, export its class from btl/__init__.py: under TYPE_CHECKING, in
   `_ON_DEMAND` and in `__all__`.
4. Check it with `mpool conform NAME`, and put its tests in tests/btl/transports.
5. Describe it in docs/transports.md, and say in docs/platforms.md what it has run on.
"""

# The transports that can be selected by name, best first. Each is imported only when it is asked for.
SHIPPED = {
    "uring": f"{__name__}.uring.device:UringComponent",
    "mlock": f"{__name__}.mlock.device:MlockComponent",
    "ofi": f"{__name__}.ofi.component:Ofi",
    "ucx": f"{__name__}.ucx:Ucx",
    "verbs": f"{__name__}.verbs:Verbs",
    "cuda": f"{__name__}.cuda.device:Cuda",
}

# What a runtime tries, in this order, when the program selects nothing.
DEFAULTS = ("uring", "mlock")


# "^" and hints pass these over. Opening cuda takes memory on a GPU, and leaves a forked child unable to use CUDA.
BY_NAME_ONLY = ("cuda",)
