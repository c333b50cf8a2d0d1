"""Runs the `fpvit` command as `python -m fpvit`."""

import sys

from fpvit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
