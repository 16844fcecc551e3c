import sys

from leakcheck._cli import main

sys.exit(main())
