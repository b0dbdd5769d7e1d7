"""`python -m equishard`."""

import sys

from equishard.cli import main

if __name__ == "__main__":
    sys.exit(main())
