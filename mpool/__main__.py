import sys

from mpool._cli import main

if __name__ == "__main__":
    sys.exit(main())
