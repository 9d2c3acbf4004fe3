"""Words of which a part is not known, and the path patterns that stand for them.

A mark is a lone surrogate, which neither a command line nor a file's name can hold.
"""

import functools
import os
import re
from collections.abc import Iterable

from intentcage.policy import patterns

STAR = "\ud800"  # any text within one name
DEEP = "\ud801"  # any number of names; it stands alone between slashes
UNKNOWN = "\ud802"  # any text at all

_MARK = re.compile(f"[{STAR}{DEEP}{UNKNOWN}]")
_NOT_BYTES = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def is_known(word: str) -> bool:
    return not _MARK.search(word)


def unmarked(text: str, filler: str = "\ufffd") -> str:
    """Text that can be encoded, and in which nobody has planted a mark."""
    return _NOT_BYTES.sub(filler, text)


def names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def basename(path: str) -> str:
    return re.sub(f"^.*[{UNKNOWN}{DEEP}]", STAR, path.rstrip("/").rpartition("/")[2], flags=re.DOTALL)


def dirname(path: str) -> str:
    folder, slash, name = path.rstrip("/").rpartition("/")
    return UNKNOWN if UNKNOWN in name and not slash else folder or slash or "."


def from_glob(glob: str) -> str:
    """A word that stands for all that a shell pattern matches."""
    return re.sub(r"\\(.)|(?:[*?]|\[[^]]{1,64}\])+", lambda match: match[1] or STAR, glob)


def from_deep_glob(glob: str) -> list[str]:
    """The same for the globs that tools expand themselves, with `**` and braces."""
    globs = [glob]
    if match := re.search(r"\{([^{}]{1,512})\}", glob):
        globs = [glob[: match.start()] + choice + glob[match.end() :] for choice in match[1].split(",")[:64]]
    plain = (re.sub(r"\{[^{}]{0,512}\}|[@+!?]\([^()]{0,512}\)", "*", each) for each in globs)
    return ["/".join(DEEP if name == "**" else from_glob(name) for name in each.split("/")) for each in plain]


def widened(path: str) -> str:
    """The same without UNKNOWN: `log-$x/a` is within `log-*`, and `$x.bak` within `**/*.bak`."""
    before, found, _ = path.partition(UNKNOWN)
    if not found:
        return path
    if before.rpartition("/")[2]:
        return before + STAR
    return f"{before}{DEEP}/{STAR}{path.rpartition(UNKNOWN)[2]}"


def tidy(path: str) -> str:
    """An absolute path with no needless mark. A folder covers all beneath it, so `a/**/*` becomes `a`."""
    kept: list[str] = []
    for name in names(path):
        if name != DEEP:
            kept.append(re.sub(f"[{STAR}{DEEP}]+", STAR, name))
        elif kept[-1:] != [DEEP]:
            kept.append(name)
    while kept[-1:] == [DEEP] or kept[-2:] == [DEEP, STAR]:
        kept.pop()
    return "/" + "/".join(kept)


def as_pattern(path: str, workspace: str) -> str:
    """How an intent spells a path."""
    if path == workspace:
        return "**"
    text = re.sub(r"[\\*,]|^[~{]|^ | $", r"\\\g<0>", path.removeprefix(workspace + "/"))
    text = text.replace(STAR, "*").replace(DEEP, "**")
    return "".join(c if c.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) for c in text)


@functools.lru_cache(4096)
def _pattern(path: str) -> patterns.Pattern:
    def name(text: str) -> patterns.Name:
        return patterns.ANY_NAMES if text == DEEP else tuple(map(os.fsencode, _MARK.split(text)))

    return patterns.Pattern(tuple(map(name, names(path))))


def covers(outer: str, inner: str) -> bool:
    """Whether a lease on `outer` reaches all of `inner`."""
    return patterns.contains(_pattern(outer), _pattern(inner))


@functools.lru_cache(1024)
def _bound(spelt: str, workspace: str) -> patterns.Pattern:
    pattern = patterns.parse(spelt)
    start = {"root": "/", "workspace": workspace, "home": os.path.expanduser("~")}[pattern.start]
    return pattern.beneath(_pattern(start))


def reaches(spelt: Iterable[str], workspace: str, path: str) -> bool:
    """Only the daemon knows what a pattern of the rules such as `{ignored}` stands for, so here it reaches nothing."""
    plain = (each.replace("{git}", ".git") for each in spelt)
    return any(patterns.contains(_bound(each, workspace), _pattern(path)) for each in plain if each[:1] != "{")
