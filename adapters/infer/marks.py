"""Words of which a part is not known, and the path patterns that stand for them.

A mark is a lone surrogate, which neither a command line nor a file's name can hold.
"""

import fnmatch
import os
import re

STAR = "\ud800"  # any text within one name
DEEP = "\ud801"  # any number of names; it stands alone between slashes
UNKNOWN = "\ud802"  # any text at all

_MARK = re.compile(f"[{STAR}{DEEP}{UNKNOWN}]")
_NOT_BYTES = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_TOKEN = re.compile(rb"\\x([0-9a-fA-F]{2})|\\(.)|(\*+)|([^\\*]+)", re.DOTALL)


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


def from_pattern(pattern: str, workspace: str) -> str:
    """The inverse of `as_pattern`."""
    word = b""
    pieces = []
    for code, escaped, stars, plain in _TOKEN.findall(os.fsencode(unmarked(pattern))):
        word += bytes.fromhex(code.decode()) + escaped + plain
        if stars:
            pieces += [os.fsdecode(word), STAR if len(stars) == 1 else DEEP]
            word = b""
    path = "".join([*pieces, os.fsdecode(word)])
    if pattern == "~" or pattern.startswith("~/"):
        return tidy(os.path.expanduser("~") + path[1:])
    return tidy(path if path.startswith("/") else f"{workspace}/{path}")


def _fits(outer: str, inner: str) -> bool:
    if inner == DEEP or STAR not in outer:
        return outer == inner
    return fnmatch.fnmatchcase(inner, re.sub(r"[*?[]", r"[\g<0>]", outer).replace(STAR, "*"))


def covers(outer: str, inner: str) -> bool:
    """Whether a lease on `outer` reaches all of `inner`. The rules have the last word; this only picks what to ask."""
    wanted = names(outer)
    places = {0}
    for name in [*names(inner), ""]:
        places |= {place + 1 for place in places if wanted[place : place + 1] == [DEEP]}
        if len(wanted) in places:
            return True
        deep = {place for place in places if wanted[place] == DEEP}
        places = deep | {place + 1 for place in places - deep if name and _fits(wanted[place], name)}
        if not places:
            break
    return False
