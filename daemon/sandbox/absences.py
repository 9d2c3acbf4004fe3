"""Explains what a failed command seems to have missed, where a sandbox lacks that on purpose.

Nothing on the host is looked at, so a note does not tell whether the thing exists there.
"""

import os
import re
from collections.abc import Iterable, Iterator

from intentcage.daemon.files.findings import HOME
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.protocol.words import shown

MOST_NOTES = 3

_LONGEST_LINE = 1 << 14
_PATH = re.compile(rb"""(?<![^\s'"=:<>(])(?<!://)(?:/|\.\./)[^\s'"`;|&<>()$*]+""")
_OF_THE_HOST = (b"/home", b"/root", b"/opt", b"/srv", b"/mnt", b"/media", b"/data", b"/var", b"/run")
_OWN = (HOME, b"/var/tmp", b"/run/intentcage")
_NO_LOGINS = "no login or key of yours enters a sandbox"
_ADVICE = {
    b".ssh": "git reaches its remotes with `pull` and `push`, and signs through an agent that the rules lease",
    b".gnupg": "To sign, lease your agent's socket in the rules",
    **dict.fromkeys(
        (b".aws", b".azure", b".kube", b".docker", b"gcloud", b"gh"), "The rules can have the relay add a credential"
    ),
}


def _of_sought(sought: Iterable[bytes]) -> Iterator[str]:
    for target in sought:
        if port := re.fullmatch(rb"localhost:([0-9]{1,5})", target):
            yield (
                f"port {int(port[1])} of localhost is the sandbox's own, and not the host's. To reach the host's, an "
                f"intent of the rules must have host.internal:{int(port[1])} in `connect`"
            )
        elif target.endswith(b"/docker.sock"):
            yield "Docker's socket is absent, since it gives root on the host. Run this step outside the sandbox"
        elif name := next((name for name in target.split(b"/") if name in _ADVICE), None):
            yield f"{name.decode()} is absent, since {_NO_LOGINS}. {_ADVICE[name]}"


def _of_paths(argv: list[str], cwd: bytes, places: Places, leased: Iterable[bytes]) -> Iterator[str]:
    showing = (places.workspace, places.alias or places.workspace, *places.trees, *places.caches, *_OWN, *leased)
    for word in _PATH.findall(os.fsencode(" ".join(argv)[:_LONGEST_LINE])):
        path = os.path.normpath(os.path.join(cwd, word))
        on_the_host = word.startswith(b"..") or any(is_under(path, top) for top in _OF_THE_HOST)
        if on_the_host and not any(is_under(path, tree) or is_under(tree, path) for tree in showing):
            yield (
                f"{shown(path[:300])} lies outside the workspace, so the sandbox does not have it. Choose a workspace "
                "that holds it, or add it to `read` under [sandbox] in the rules"
            )


def notes(argv: list[str], cwd: bytes, places: Places, leased: Iterable[bytes], sought: Iterable[bytes]) -> list[str]:
    """`leased` are the paths that some intent can show, and `sought` what it did not find."""
    return list(dict.fromkeys((*_of_sought(sought), *_of_paths(argv, cwd, places, leased))))[:MOST_NOTES]
