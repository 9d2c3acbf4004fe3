"""Finds a row's folders of downloads, and decides whether the caller's own may lie beneath a sandbox's."""

import contextlib
import glob
import itertools
import json
import os
import re

from intentcage.client.packages.found import Found
from intentcage.client.packages.indexes import Logins
from intentcage.client.packages.lookup import Lookup
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Downloads
from intentcage.protocol.tools import Folder, Tool, file_and_line

_MOST_MANIFESTS = 16
_MOST_NAMES = 2000
# The names of files in which tools keep logins, or settings that may have some.
_MAY_HOLD_LOGINS = r"""(?ix)
    .*(?:token|credential|secret|passw|auth|login|cookie|history|keyring|netrc|settings|config|_rsa|_ed25519|_ecdsa)
        [\w-]*(?:\.(?:json|toml|ya?ml|xml|ini|txt|db|sqlite))?
    | .*\.(?:pem|key|p12|pfx|env|properties|conf|cfg) | \..*rc | \.env\..*
"""


def _refuse_private(name: str, folder: str, found: Found) -> None:
    """No forbid holds among downloads, and the author of a row may not know all that lies beside them."""
    real = os.path.realpath(folder)
    home = os.path.realpath(found.home)
    cause = "holds your home" if (home + "/").startswith(real.rstrip("/") + "/") else ""
    if real in (f"{home}/{each}" for each in (".cache", ".config", ".local", ".local/share", ".local/state")):
        cause = "has the files of many tools"
    waiting = [real]
    left = _MOST_NAMES
    while waiting and left and not cause:
        with contextlib.suppress(OSError), os.scandir(here := waiting.pop(0)) as listing:
            for entry in itertools.islice(listing, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    waiting += [entry.path] if here == real else []
                elif re.fullmatch(_MAY_HOLD_LOGINS, entry.name):
                    cause = f"has {os.path.relpath(entry.path, real)}, which may hold a login"
    if cause:
        raise IntentcageError(
            f"the rules' tool.{name} would show {folder} to every command, but it {cause}. "
            "Have the row name a folder that has only downloads, or give it no `manifests`."
        )


def _is_private(part: Folder, folder: str, logins: Logins) -> bool:
    """An index's pages repeat the token that its URL has in the path."""
    if (part.names_urls and logins.in_a_url) or (part.from_the_index and logins.in_a_path):
        return True
    return any(any(glob.iglob(pattern, root_dir=folder)) for pattern in part.private)


def find(found: Found, name: str, row: Tool, lookup: Lookup, logins: Logins) -> None:
    for cache, part in row.downloads.items():
        folder = next(iter(lookup.paths(part.folder)), "")
        if not folder or (part.if_there and not os.path.isdir(folder)):
            continue
        if (part.program and not found.has(part.program, lookup)) or (found.has_image and not part.in_images):
            continue
        patterns = row.manifests if part.manifests is None else part.manifests
        manifests = [each for each in patterns if "*" not in each]
        manifests += found.manifests(each for each in patterns if "*" in each)
        if _is_private(part, folder, logins):
            # What was written over the caller's downloads may refer to them, so this is another cache.
            cache += "-alone"
            manifests = []
        if part.of_the_rules and manifests:
            _refuse_private(name, folder, found)
        found.downloads.append(
            Downloads(cache, folder, manifests[:_MOST_MANIFESTS], part.link or None, part.variable or None)
        )
        if part.line:
            file, line = file_and_line(part.line)
            found.add_file(file, line.replace("<folder>", json.dumps(folder, ensure_ascii=False)))
