"""intentcage unlabel: takes the label `private` off files, once a person has seen that they hold no secret."""

import argparse
import contextlib
import os
import stat
from collections.abc import Iterator

from intentcage.cli.say import say
from intentcage.policy.oversight import PRIVATE_MARK
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.words import counted
from intentcage.protocol.words import printable


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  intentcage unlabel --list\n  intentcage unlabel build .git\n"
    parser.add_argument("--list", action="store_true", help="only name the files that have it")
    parser.add_argument("paths", nargs="*", default=["."], metavar="PATH", help="default: this folder")


def _marked(top: str) -> Iterator[str]:
    os.lstat(top)
    for path in (top, *(os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)):
        with contextlib.suppress(OSError):
            if PRIVATE_MARK in os.listxattr(path, follow_symlinks=False):
                yield os.path.normpath(path)


def _unmark(path: str) -> None:
    mode = stat.S_IMODE(os.stat(path).st_mode)
    os.chmod(path, mode | stat.S_IWUSR)
    try:
        os.removexattr(path, PRIVATE_MARK)
    finally:
        os.chmod(path, mode)


def run(arguments: argparse.Namespace) -> int:
    count = 0
    try:
        for path in (path for top in arguments.paths for path in _marked(top)):
            count += 1
            if arguments.list:
                print(printable(path))
            else:
                _unmark(path)
    except OSError as problem:
        raise IntentcageError(f"cannot use {printable(problem.filename)}: {problem.strerror}") from None
    if not arguments.list:
        say(f"took the label off {counted(count, 'file')}")
    return 0
