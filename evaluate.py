"""The same as `frcnn evaluate`. `python evaluate.py --help` lists the settings."""

import sys

from frcnn.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
