import sys

from mpool._tools.command import main

if __name__ == "__main__":
    sys.exit(main())
