"""Times commands, tasks and features through each way in, beside the same work with no sandbox. It needs no root."""

import argparse
import os
from pathlib import Path

from bench.figures import hardware, scratch_as_users_do
from bench.ways.commands import commands
from bench.ways.features import features
from bench.ways.starts import starts
from bench.ways.tasks import tasks
from bench.ways.timing import NO_SSH
from tests import support

PARTS = {part.__name__: part for part in (commands, starts, tasks, features)}


def main():
    parser = argparse.ArgumentParser("python -m bench.ways", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=40, help="of a small command. Longer work gets a tenth")
    parser.add_argument("--typescript", type=Path, metavar="DIR", help="where the TypeScript client is installed")
    arguments = parser.parse_args()
    print(f"{hardware()}, as {'root' if os.geteuid() == 0 else 'a plain user'}.\n")
    with (
        scratch_as_users_do(INTENTCAGE_SSH_COMMAND=NO_SSH) as top,
        support.daemon(socket := str(top / "socket"), "--log", top / "log"),
    ):
        for name in arguments.only:
            PARTS[name](top, socket, arguments)


if __name__ == "__main__":
    main()
