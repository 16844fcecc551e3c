"""Imports every module of kernels, so that a new one needs no entry in any list."""

import importlib
import pkgutil

from mpool._kernels import cache, core, entry, heap

for _layer in (core, cache, heap, entry):
    for _module in pkgutil.walk_packages(_layer.__path__, f"{_layer.__name__}."):
        importlib.import_module(_module.name)
