"""The command line, run in this process."""

import sys

from heldout.trainer.cli import main


def heldout(*arguments):
    """The exit status."""
    before, sys.argv = sys.argv, ["heldout", *map(str, arguments)]
    try:
        main()
    except SystemExit as ended:
        return ended.code
    finally:
        sys.argv = before
