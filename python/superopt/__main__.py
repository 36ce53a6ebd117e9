"""The `superopt` command."""

import signal
import sys

from ._library import native


def main() -> None:
    # Python's own handler would hold Ctrl-C back until the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(native.main(["superopt", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
