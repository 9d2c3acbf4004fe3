"""What a `[notify]` table needs of the machine: its secret, its program, and a user to run as."""

import base64
import contextlib
import os
from collections.abc import Iterator, Mapping

from intentcage.daemon.caller import Caller
from intentcage.kernel.files import links_and_end
from intentcage.monitor import requests
from intentcage.policy.oversight import CALLER, Receiver
from intentcage.protocol.errors import IntentcageError

_NOBODY = 65534
_SHORTEST_SECRET, _LONGEST_SECRET = 16, 4096
_EVERYONES = (b"/usr/", b"/bin", b"/sbin", b"/lib", b"/etc/alternatives/", b"/dev/")


def files_of(receiver: Receiver) -> Iterator[bytes]:
    """What no lease may reach, since it runs outside any sandbox. Commands need the system's programs themselves."""
    named = [word for word in receiver.program if os.path.isabs(word) and os.path.isfile(word)]
    yield from (x for word in named for x in links_and_end(os.fsencode(word)) if not x.startswith(_EVERYONES))
    yield from links_and_end(os.fsencode(receiver.secret_file)) if receiver.secret_file else ()


def _secret(receiver: Receiver, environ: Mapping[str, str]) -> tuple[bytes, ...]:
    """The keys to sign with. The libraries of Standard Webhooks read a text as base64 even with no `whsec_`."""
    where = receiver.secret_file or f"the variable {receiver.secret_variable}"
    text = environ.get(receiver.secret_variable or "", "")
    try:
        if receiver.secret_file:
            with open(receiver.secret_file, encoding="utf-8-sig") as file:
                text = file.read(_LONGEST_SECRET + 1)
        text = text.strip()
        secret = base64.b64decode(text[6:] + "==") if text.startswith("whsec_") else text.encode()
    except (OSError, ValueError) as problem:
        cause = getattr(problem, "strerror", "it is not UTF-8 text, or not base64 after whsec_")
        raise IntentcageError(f"{receiver.rule}: cannot read its secret from {where}: {cause}") from None
    if not _SHORTEST_SECRET <= len(secret) < _LONGEST_SECRET:
        limits = f"from {_SHORTEST_SECRET} to {_LONGEST_SECRET - 1} bytes"
        raise IntentcageError(f"{receiver.rule}: its secret in {where} must have {limits}")
    with contextlib.suppress(ValueError):
        if not text.startswith("whsec_") and len(decoded := base64.b64decode(text + "==")) >= _SHORTEST_SECRET * 3 // 4:
            return secret, decoded
    return (secret,)


def checked(receiver: Receiver, environ: Mapping[str, str]) -> tuple[bytes, ...]:
    """Returns the keys that it signs with."""
    if receiver.program and not (os.path.isfile(path := receiver.program[0]) and os.access(path, os.X_OK)):
        raise IntentcageError(f"{receiver.rule}: {path} is not a program that can be run")
    if os.geteuid() != 0 and receiver.user not in (None, CALLER, str(os.geteuid())):
        raise IntentcageError(f"{receiver.rule}: only root's daemon can notify as another user. Leave out `user`.")
    return _secret(receiver, environ) if receiver.secret_file or receiver.secret_variable else ()


def for_monitor(receiver: Receiver, *, has_caller: bool = True) -> requests.Receiver:
    user = (requests.CALLER if has_caller else _NOBODY) if receiver.user == CALLER else int(receiver.user or _NOBODY)
    return requests.Receiver(user, tuple(map(os.fsencode, receiver.program)))


def user_for(receiver: Receiver, caller: int | None) -> Caller:
    if os.geteuid() != 0:
        return Caller(os.geteuid(), os.getegid(), (), 0o022)
    uid = caller if receiver.user == CALLER else int(receiver.user or _NOBODY)
    return Caller.named(_NOBODY if uid is None else uid)
