"""The `busrun` command."""

import sys

from busrun.launch import head_start


def main() -> None:
    head_start.begin(sys.argv[1:])
    try:
        from busrun.cli import main as cli

        cli.main()
    finally:
        head_start.give_up()


if __name__ == "__main__":
    main()
