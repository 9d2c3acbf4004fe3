"""What git runs in a sandbox in the place of ssh, gpg, gpgsm and ssh-keygen. The first argument says which.

To reach one of the repository's remotes, or to sign, it connects to a socket behind which the user's client does that.
For all else it runs the real program.
"""

import contextlib
import json
import os
import shlex
import socket
import sys
import threading
from typing import NoReturn

_CHUNK = 1 << 16


def _fail(message: str) -> NoReturn:
    sys.exit(f"intentcage: {message}")


def _connect(path: str, purpose: str, intent: str) -> socket.socket:
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.connect(path)
    except PermissionError:
        _fail(f"{purpose} needs the intent {intent}")
    except OSError:
        _fail(f"{purpose} takes your keys, and no client of yours is attached to the sandbox to use them")
    return stream


def _carry(stream: socket.socket) -> NoReturn:
    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, _CHUNK):
                stream.sendall(data)
            stream.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := stream.recv(_CHUNK):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    os._exit(0)


def _ssh(words: list[str], remotes: list[list[str]]) -> None:
    """git ends its arguments with the host and the command."""
    port = words[words.index("-p") + 1] if "-p" in words[:-1] else "0"
    try:
        service, path, *_ = shlex.split(words[-1])
    except (ValueError, IndexError):
        return
    for destination, own_port, own_path, kind, socket_path, on_the_web in remotes:
        if words[-2:-1] == [destination] and port == str(own_port) and path.lstrip("/") == own_path.lstrip("/"):
            if service == kind:
                is_push = kind == "git-receive-pack"
                _carry(_connect(socket_path, f"reaching {destination}", "push" if is_push else "pull"))
            if service == "git-lfs-authenticate" and on_the_web:  # the server's own answer would hold a token
                print(json.dumps({"href": on_the_web.removesuffix(".git") + ".git/info/lfs"}))
                sys.exit()
            if service.startswith("git-lfs-"):
                sys.exit(1)


def _signature(socket_path: str, payload: bytes) -> bytes:
    with _connect(socket_path, "signing", "sign") as stream, contextlib.suppress(OSError):
        stream.sendall(payload)
        stream.shutdown(socket.SHUT_WR)
        if (answer := stream.makefile("rb").read()).startswith(b"-----BEGIN "):
            return answer
        _fail(answer.decode(errors="replace").strip() or "the signing was cut off")
    _fail("the signing was cut off")


def _sign(program: str, words: list[str], socket_path: str) -> None:
    """The user's own settings choose the key, whichever is named here."""
    if program == "ssh-keygen" and words[:2] == ["-Y", "sign"]:
        with open(words[-1], "rb") as payload:
            signature = _signature(socket_path, payload.read())
        with open(words[-1] + ".sig", "wb") as file:
            file.write(signature)
        sys.exit()
    if program != "ssh-keygen" and "-bsau" in words:
        sys.stdout.buffer.write(_signature(socket_path, sys.stdin.buffer.read()))
        print("\n[GNUPG:] SIG_CREATED ", file=sys.stderr)
        sys.exit()


def main() -> None:
    program, *words = sys.argv[1:]
    with open(os.path.join(os.path.dirname(__file__), "stubs.json")) as file:
        table = json.load(file)
    if program == "ssh":
        _ssh(words, table["remotes"])
    elif table["sign"]:
        _sign(program, words, table["sign"])
    try:
        os.execvp(program, [program, *words])
    except OSError as problem:
        _fail(f"cannot run {program}: {problem.strerror}")


if __name__ == "__main__":
    main()
