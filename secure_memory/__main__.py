"""`python -m secure_memory` is the `secure-memory` command."""

import sys

from secure_memory.cli import main

if __name__ == "__main__":
    sys.exit(main())
