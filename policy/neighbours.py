"""Recognises the names that tools and people give to a file's neighbours: its temporary files, and its copies."""

import functools
import re

from intentcage.policy.patterns import Name

# sed, perl, Python's tempfile, Rust's tempfile, Go, GLib, binutils, pnpm, and vim's test of a folder.
_NAMELESS = re.compile(
    rb"(?:sed|XX|st)[A-Za-z0-9]{6}|tmp[a-z0-9_]{8}(?:\.tmp)?|\.?tmp[.-]?[A-Za-z0-9]{6,10}"
    rb"|\.goutputstream-[A-Z0-9]{6}|_tmp_[0-9]+_[0-9a-f]{8,32}|4913"
)
# What follows the file's own name. A random ending has six characters or more, which no source file's ending has.
_ENDING = re.compile(
    rb"~|#|\.(?:tmp|temp|new|old|bak|orig|rej|lock|part|save|sw[a-z]x?|isorted|un~)|___jb_(?:tmp|old)___"
    rb"|[.-]?[0-9]{3,}|[.-][A-Za-z0-9_]{6,32}|[.-](?:tmp|temp)[.-]?[0-9a-f.-]{1,48}|[.-]?[\w.-]{1,48}\.tmp"
    rb"|-(?:journal|wal|shm|go-tmp-umask)"
    rb"|(?:(?<=\.\w)|(?<=\.\w\w)|(?<=\.\w{3})|(?<=\.\w{4}))[A-Za-z0-9]{6}"  # cargo, and busybox's sed
)
_PASSING = re.compile(rb"(?i)^[._~#]|te?mp|timestamp|\.part")
_RANDOM = re.compile(rb"[0-9]{4}|(?=[A-Za-z]*[0-9])[A-Za-z0-9]{6}|[._-](?=[a-z]*[A-Z])[A-Za-z]{6}(?![A-Za-z])")
_BEGINNINGS = (b"", b".", b"#", b".#")

# What marks a copy, at the end of its name or before its extension: `a (1).json`, `a copy.json`, `a_BASE_12.json`.
_WORD = rb"[ ._-]{1,3}(?:bak|bk|bkp|backup|old|orig|original|prev|previous|copy|saved?|te?mp)\d*| ?\([^()]*\)"
_MARK = _WORD + rb"|[ ._-]\d+|_(?:base|local|remote)_\d+|\.sync-conflict-[\w-]+"
_SWAP = rb"\.(?:s[vw][a-z]x?|un~|kate-swp)(?<!\.svg)(?<!\.swf)"  # the editor also puts a dot before such a name
_LAST_MARK = rb"[~#]|\.~\d+~|___jb_(?:tmp|old)___|\.(?:new|rej|txt|gz|bz2|xz|zst)|\.(?:bak|backup|save|\d).*|-\d{4}.*"
_COPY = [
    re.compile(rb"(?is)" + each)
    for each in (
        rb"(.+?)(?:%s|%s|%s)()" % (_MARK, _SWAP, _LAST_MARK),
        rb"(.+?)(?:%s)(\.[^.]+)" % _MARK,
        rb"\.(.+)%s()" % _SWAP,
        rb"(?:#|copy (?:\(\d+\) )?of )(.+)()",
    )
]
_MAY_BE_MARKED = re.compile(rb"(?is)(?=[ ._(~#-])(?:%s|%s|%s)|^copy " % (_MARK, _SWAP, _LAST_MARK))
_COPIED_FOLDER = re.compile(rb"(?is)(.+?)(?:%s|~)(?:%s|~)?(?:[ ._-]\d[^/]*)?" % (_WORD, _WORD))
_MOST_ORIGINALS = 24


def is_nameless(name: bytes) -> bool:
    """Whether this is a temporary name that does not say which file it is for."""
    return _NAMELESS.fullmatch(name) is not None


def looks_random(name: bytes) -> bool:
    """Whether the next run will have another name in its place."""
    if re.search(rb"\.(?:toml|lock)[A-Za-z0-9]{6}$", name):
        return True
    return is_nameless(name) or bool(_PASSING.search(name) and _RANDOM.search(name))


def sure_original(name: bytes) -> bytes | None:
    """What a temporary name is for, where the name alone tells: cargo's folder, and Go's test of a file's mode."""
    match = re.fullmatch(rb"(target)[A-Za-z0-9]{6}|(.+)-go-tmp-umask", name)
    return match and (match[1] or match[2])


def originals(name: bytes) -> list[bytes]:
    """The names of the files for which this could be the temporary name, the longest first."""
    found = [name[2:]] if name.startswith(b".#") and name[2:] else []
    for beginning in _BEGINNINGS:
        if name.startswith(beginning):
            start = len(beginning)
            found += [name[start:end] for end in range(start + 1, len(name)) if _ENDING.fullmatch(name, end)]
    return sorted(found, key=len, reverse=True)


@functools.lru_cache(1024)
def copied_from(name: bytes) -> tuple[bytes, ...]:
    """The names of the files of which this could be a copy, a backup, an editor's swap file or a rotated log."""
    found = [name]
    for each in filter(_MAY_BE_MARKED.search, found):  # it grows as we go
        for form in _COPY:
            if len(found) <= _MOST_ORIGINALS and (match := form.fullmatch(each)) and match[1] + match[2] not in found:
                found.append(match[1] + match[2])
    return tuple(found[1:])


@functools.lru_cache(1024)
def folder_copied_from(name: bytes) -> bytes:
    """Its own name, if it is no copy. A number alone does not make it one, since that is mostly a version."""
    match = _COPIED_FOLDER.fullmatch(name)
    return match[1] if match else name


@functools.lru_cache(4096)
def with_marks(name: Name) -> Name:
    """A pattern that also fits every copy of what `name` fits, but for a mark at its start. It fits more than those."""
    if not name:
        return name
    text = b"\0".join(name)
    stem, dot, extension = text.rpartition(b".")
    return tuple(re.split(rb"\0+", (stem + b"\0" + dot + extension if stem else text) + b"\0"))
