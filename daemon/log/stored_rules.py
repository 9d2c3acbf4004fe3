"""The rules behind each digest in the log, as `rules show` prints them. They lie in `audit/rules/`."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from intentcage.daemon.state import audit_folder, write_whole
from intentcage.policy.files.show import render
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.oversight import StoredRules
from intentcage.protocol.words import as_bytes, printable

MOST = 10_000  # then those go that were in force longest ago

_KIND = "sha256:"


def keep(every: Iterable[Rules], environ: Mapping[str, str]) -> None:
    """Raises OSError."""
    folder = audit_folder(b"rules", environ)
    for rules in every:
        try:
            os.utime(path := b"%s/%s.toml" % (folder, rules.digest.removeprefix(_KIND).encode()))
        except FileNotFoundError:
            write_whole(path, as_bytes(render(rules)))
            if len(stored := list(os.scandir(folder))) > MOST:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(min(stored, key=lambda each: each.stat().st_mtime))


def find(digest: str, environ: Mapping[str, str]) -> StoredRules:
    if not re.fullmatch(f"{_KIND}[0-9a-f]{{4,64}}", digest):
        raise IntentcageError(f"{printable(digest[:80])} is not a digest: {_KIND} and 4 to 64 of its digits")
    try:
        folder = os.fsdecode(audit_folder(b"rules", environ))
        names = [name for name in os.listdir(folder) if name.startswith(digest.removeprefix(_KIND))]
        if len(names) == 1:
            with open(f"{folder}/{names[0]}", encoding="utf-8", errors="replace") as file:
                return StoredRules(_KIND + names[0].removesuffix(".toml"), file.read())
    except OSError as problem:
        raise IntentcageError(f"cannot read the stored rules: {problem.strerror}") from None
    raise IntentcageError(f"several rules begin with {digest}" if names else f"no rules are stored for {digest}")
