"""The same as `frcnn train`. `python train.py --help` lists the settings."""

import sys

from frcnn.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
