"""The modules that `python -m` looks for in the current folder first, on its way to pip, venv or http.server."""

from collections.abc import Collection, Iterator

from intentcage.policy.patterns import Pattern

# What `python -X importtime -m` lists for pip, venv, json.tool, http.server, pydoc, zipfile and tarfile, but for the
# modules that are built into the interpreter.
MODULES = frozenset(
    b"""__future__ _asyncio _bisect _blake2 _bz2 _compat_pickle _compression _contextvars _csv _datetime _decimal
    _hashlib _heapq _json _lzma _markupbase _opcode _pickle _posixsubprocess _queue _random _sha512 _socket _ssl
    _struct _typing _uuid _weakrefset argparse array ast asyncio base64 binascii bisect bz2 calendar collections
    colorsys compileall concurrent configparser contextlib contextvars copy copyreg csv dataclasses datetime decimal
    dis email ensurepip enum fcntl filecmp fnmatch fractions functools getopt getpass gettext glob grp gzip hashlib
    heapq hmac html http importlib inspect ipaddress json keyword linecache locale logging lzma math mimetypes mmap
    numbers opcode operator optparse pathlib pickle pip pkgutil platform plistlib pprint py_compile pydoc pyexpat
    queue quopri random re reprlib select selectors shlex shutil signal socket socketserver ssl string stringprep
    struct subprocess sysconfig tarfile tempfile termios textwrap threading token tokenize traceback types typing
    unicodedata urllib uuid venv warnings weakref xml xmlrpc zipfile zlib""".split()
)


def shadowing(workspace: bytes, besides: Collection[bytes]) -> Iterator[Pattern]:
    top = Pattern.exact(workspace).names
    for module in sorted(MODULES.difference(besides)):
        yield Pattern((*top, (module + b".py",)))
        yield Pattern((*top, (module + b".pyc",)))
        yield Pattern((*top, (module + b".", b"so")))
        yield Pattern((*top, (module,), (b"__init__.", b"")))
