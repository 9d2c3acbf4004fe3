"""One user's images and kits. Each is made in `work/` under a lock, and gets its name only when it is whole."""

import contextlib
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator

from intentcage.daemon.files.tree import Tree
from intentcage.daemon.stores.systems.system import IMAGES, KITS, NAMES
from intentcage.daemon.stores.systems.unprivileged.steps import Steps
from intentcage.kernel.files import closing, own_path
from intentcage.kernel.inodes import sync_file_system

_WORK = "work"
_LOCKS = "locks"


def enter(folder: int) -> None:
    """Paths start there from now on, since the caller may be unable to reach it by its name."""
    os.fchdir(folder)
    os.umask(0o022)
    for name in (IMAGES, KITS, NAMES, _WORK, _LOCKS):
        os.makedirs(name, 0o700, exist_ok=True)


def entries(top: str) -> Iterator[tuple[bytes, os.stat_result]]:
    """All beneath a folder that may be changing. Each folder is opened to its owner first, and no link is followed."""
    with closing(os.open(top, os.O_PATH | os.O_NOFOLLOW)) as fd:
        tree = Tree(fd)
        folders = [b""]
        while folders:
            path = folders.pop()
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError),
                tree.open(path, os.O_PATH | os.O_DIRECTORY) as pin,
            ):
                if (mode := stat.S_IMODE(os.fstat(pin).st_mode)) & 0o700 != 0o700:
                    os.chmod(own_path(pin), mode | 0o700)
                for name in os.listdir(own_path(pin)):
                    with contextlib.suppress(FileNotFoundError):
                        status = os.lstat(name, dir_fd=pin)
                        if stat.S_ISDIR(status.st_mode):
                            folders.append(os.path.join(path, name))
                        yield os.path.join(path, name), status


def _clear(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), closing(os.open(".", os.O_PATH)) as here:
        for _ in entries(path):
            pass
        Tree(here).clear(os.fsencode(path))


def _take(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock(name: str) -> contextlib.AbstractContextManager[int]:
    return closing(os.open(f"{_LOCKS}/{name}", os.O_RDWR | os.O_CREAT, 0o600))


@contextlib.contextmanager
def making(folder: str, steps: Steps) -> Iterator[str]:
    """Gives an empty folder to make `folder` in. Whoever else was making it may have finished meanwhile."""
    name = os.path.basename(folder)
    with _lock(name) as lock:
        steps.until("waiting for another sandbox that needs the same", lambda: _take(lock))
        _clear(work := f"{_WORK}/{name}")
        os.mkdir(work, 0o755)
        try:
            yield work
        finally:
            _clear(work)


def publish(made: str, folder: str) -> None:
    with closing(os.open(made, os.O_DIRECTORY)) as fd:
        sync_file_system(fd)  # or a crash could leave empty files under a name that says they are whole
    os.rename(made, folder)


def is_in_use(folder: str) -> bool:
    with closing(os.open(folder, os.O_DIRECTORY)) as fd:
        return not _take(fd)


def remove(folder: str) -> bool:
    """Unless a sandbox holds it."""
    with closing(os.open(folder, os.O_DIRECTORY)) as fd, _lock(name := secrets.token_hex(8)) as lock:
        try:
            if free := _take(lock) and _take(fd):
                os.rename(folder, f"{_WORK}/{name}")
                _clear(f"{_WORK}/{name}")
        finally:
            os.unlink(f"{_LOCKS}/{name}")
        return free


def sweep() -> None:
    """What jobs that were killed have left."""
    for name in os.listdir(_WORK):
        with _lock(name) as lock:
            if _take(lock):
                _clear(f"{_WORK}/{name}")
