"""Where the package's own files are."""

import os
import sys

PACKAGE_FOLDER = os.path.abspath(sys.modules[__name__.partition(".")[0]].__path__[0])


def get_include() -> str:
    """Returns the folder that holds `mpool.h`. A program that includes it needs `btl.get_include()` too."""
    return PACKAGE_FOLDER
