"""`python -m gpujob` runs the gpujob command, even if its folder is not on PATH."""

import os
import sys

from ._program import find_program

if __name__ == "__main__":
    os.execv(find_program(), ["gpujob", *sys.argv[1:]])
