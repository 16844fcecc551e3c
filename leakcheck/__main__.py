import sys

from leakcheck._command.main import main

sys.exit(main())
