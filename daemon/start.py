"""What `intentcage daemon` does first: it takes its socket and, if it is root, becomes the monitor."""

import contextlib
import json
import os
import pwd
import socket
import stat
import sys
from typing import NamedTuple, NoReturn

from intentcage.daemon import activation
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.policy.files.values import group_id, user_id
from intentcage.protocol.errors import IntentcageError

DEFAULT_LOG = "/var/log/intentcage/decisions.jsonl"
REAL_IDS = "INTENTCAGE_REAL_IDS"

_MOST_REAL_IDS = 60  # an id map must fit one page


class Options(NamedTuple):
    rules: str | None
    socket: str
    log: str | None
    group: str | None
    operators: str | None
    spares: int
    trial: str | None
    user: str | None


def gid_of(group: str | None) -> int | None:
    try:
        return None if group is None else group_id(group)
    except ValueError as problem:
        raise IntentcageError(str(problem)) from None


def listen(stack: contextlib.ExitStack, path: str, gid: int | None) -> socket.socket:
    """Only root may connect, and the members of the group."""
    if gid is not None and os.geteuid() != 0:
        raise IntentcageError("only root's daemon can serve other users. Leave out --group, or use sudo.")
    listening = stack.enter_context(socket.socket(socket.AF_UNIX))
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                if probe.connect_ex(path) == 0:
                    raise IntentcageError(f"a daemon is already listening on {path}")
                os.unlink(path)
        os.fchmod(listening.fileno(), 0o600)
        listening.bind(path)
        stack.callback(_unlink, os.path.abspath(path))
        os.chown(path, -1, -1 if gid is None else gid)
        os.chmod(path, 0o600 if gid is None else 0o660)
        listening.listen(socket.SOMAXCONN)
    except OSError as problem:
        raise IntentcageError(f"cannot listen on {path}: {problem.strerror or problem}") from None
    return listening


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def make_default_logs_folder() -> None:
    with contextlib.suppress(OSError):  # opening the log says what is wrong
        os.makedirs(os.path.dirname(DEFAULT_LOG), 0o750, exist_ok=True)


def _ids_of(name: str, what: str) -> tuple[int, list[int]]:
    """A user's id, and their groups with the primary one first. None of them is root's."""
    try:
        uid = user_id(name)
    except ValueError as problem:
        raise IntentcageError(f"{what}: {problem}") from None
    if not 0 < uid < 2**31 - 1:
        raise IntentcageError(f"{what} cannot name root, or an id from 2147483647 up")
    groups = []
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(uid)
        groups = [gid for gid in (user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)) if gid]
    return uid, groups or [uid]


def _real_ids() -> tuple[list[int], list[int]]:
    users = [_ids_of(name, REAL_IDS) for name in os.environ.get(REAL_IDS, "").replace(",", " ").split()]
    uids, gids = sorted({uid for uid, _ in users}), sorted({gid for _, groups in users for gid in groups})
    if max(len(uids), len(gids)) > _MOST_REAL_IDS:
        raise IntentcageError(f"{REAL_IDS} names at most {_MOST_REAL_IDS} users, with as many groups in all")
    return uids, gids


def _become_monitor(options: Options, inherited: socket.socket | None) -> NoReturn:
    setup: dict[str, object] = {}
    if options.user:
        uid, groups = _ids_of(options.user, "--user")
        setup["user"] = uid, groups[0]
    gid_of(options.operators)
    if (gid := gid_of(options.group or options.operators)) is not None or inherited:
        setup["real"] = _real_ids()
    if options.log is None:
        make_default_logs_folder()
    with contextlib.ExitStack() as stack:
        listening = inherited or listen(stack, options.socket, gid)
        listening.set_inheritable(True)
        setup |= {"listening": listening.fileno(), "unlink": None if inherited else os.path.abspath(options.socket)}
        for_daemon = {"options": options, "listening": listening.fileno(), "systemd": activation.hand_on()}
        python = sys.executable, "-P", "-X", "utf8", "-m"
        os.execv(sys.executable, [*python, "intentcage.monitor.main", json.dumps(setup), json.dumps(for_daemon)])


def take_socket(options: Options) -> tuple[Options, socket.socket | None]:
    """With any socket of systemd's. For root this does not return."""
    if inherited := activation.inherited_socket():
        options = options._replace(socket=inherited.getsockname())
    if PRIVILEGE.has_other_ids:
        _become_monitor(options, inherited)
    if options.user:
        raise IntentcageError("only root's daemon can take another user's id. Leave out --user, or use sudo.")
    return options, inherited
