"""`python -m fpvit` is the `fpvit` command."""

import sys

from fpvit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
