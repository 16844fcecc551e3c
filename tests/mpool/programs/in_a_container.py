"""Runs a command under Docker's default limits."""

import os
import sys

from confining import take_dockers_limits

take_dockers_limits()
os.execv(sys.argv[1], sys.argv[1:])
