"""Which of the host's folders a sandbox may get beside its workspace, by `--add-dir` or by an intent with `outside`."""

import os
import re

from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places

_OF_THE_SANDBOX = (b"/proc", b"/sys", b"/dev", b"/run", b"/var/run")
_SCRATCH = (b"/tmp", b"/var/tmp", b"/dev/shm")
_OF_PEOPLE = (b"/home", b"/root", b"/opt", b"/srv", b"/mnt", b"/media", b"/data")
_ORDINARY = (b"/dev/shm/", b"/run/media/")
_ANYONES_HOME = re.compile(rb"/root|/home(?:/[^/]+)?")
_OF_ALL_PROGRAMS = (b".config", b".cache", b".local", b".local/share", b".local/state", b".var", b".var/app", b"snap")


def around(places: Places) -> list[bytes]:
    """The folders in which the host may have what a command misses."""
    above = [os.path.dirname(each) for each in places.projects]
    return [*_OF_PEOPLE, *places.homes, *(each for each in above if each not in (b"/", *_SCRATCH))]


def objection(path: bytes, places: Places, *, writing: bool) -> str | None:
    """Why not, in words that follow the path. It is absolute and free of symbolic links."""
    is_special = any(is_under(path, each) for each in _OF_THE_SANDBOX) and not path.startswith(_ORDINARY)
    if is_special or any(is_under(each, path) for each in _SCRATCH):
        return "is a place that the sandbox needs itself"
    if _ANYONES_HOME.fullmatch(path) or any(is_under(home, path) for home in places.homes):
        return "is a home folder or holds one, with secrets that no rule can name. Name a folder in it"
    if any(path == home + b"/" + name for home in places.homes for name in _OF_ALL_PROGRAMS):
        return "has the files of all your programs, with secrets that no rule can name. Name one program's folder"
    if writing and any(is_under(path, each) for each in places.toolchains):
        return "belongs to the system or to a toolchain, whose programs the host runs unasked"
    return None


def objection_to_leasing(path: bytes, places: Places, *, writing: bool) -> str | None:
    if any(is_under(path, each) for each in places.workspaces):
        return "lies in the workspace or in an added folder, and needs no such intent"
    if found := objection(path, places, writing=writing):
        return found
    if places.is_in_cache(path) or any(is_under(cache, path) for cache in places.caches):
        return "is where the sandbox has a cache of its own. To have the host's folder there, use --add-dir"
    return None
