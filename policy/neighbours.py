"""Recognises the names that tools give to the temporary neighbour of a file that they are replacing."""

import re

# sed, perl, Python's tempfile, Rust's tempfile, Go, GLib, binutils, pnpm, and vim's test of a folder.
_NAMELESS = re.compile(
    rb"(?:sed|XX|st)[A-Za-z0-9]{6}|tmp[a-z0-9_]{8}(?:\.tmp)?|\.?tmp[.-]?[A-Za-z0-9]{6,10}"
    rb"|\.goutputstream-[A-Z0-9]{6}|_tmp_[0-9]+_[0-9a-f]{8,32}|4913"
)
# What follows the file's own name. A random ending has six characters or more, which no source file's ending has.
_ENDING = re.compile(
    rb"~|#|\.(?:tmp|temp|new|old|bak|orig|rej|lock|part|save|sw[a-z]x?|isorted|un~)|___jb_(?:tmp|old)___"
    rb"|[.-]?[0-9]{3,}|[.-][A-Za-z0-9_]{6,32}|[.-](?:tmp|temp)[.-]?[0-9a-f.-]{1,48}|[.-]?[\w.-]{1,48}\.tmp"
    rb"|-(?:journal|wal|shm|go-tmp-umask)|(?<=\.toml|\.lock)[A-Za-z0-9]{6}"
)
_PASSING = re.compile(rb"(?i)^[._~#]|te?mp|timestamp|\.part")
_RANDOM = re.compile(rb"[0-9]{4}|(?=[A-Za-z]*[0-9])[A-Za-z0-9]{6}|[._-](?=[a-z]*[A-Z])[A-Za-z]{6}(?![A-Za-z])")
_BEGINNINGS = (b"", b".", b"#", b".#")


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
