"""Rewrites a dotenv file with the same variable names and placeholder values. Does no I/O.

Names are the only text copied from the real file. A placeholder reveals only its value's type: see `_made_up`.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from dotenv.parser import Binding, parse_stream

from intentcage.policy.network import PLACEHOLDER

HEADER = b"# intentcage has put placeholders in the place of the real values.\n"
LARGEST = 1 << 18

codecs.lookup("unicode-escape")  # import the codec now: the parser's lazy import would fail in the broker's empty root

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,127}")
_USUAL_NAME = re.compile(r"[A-Z]{1,16}|[A-Z][A-Z0-9]*(_+[A-Z0-9]+)+")
_BARE = re.compile(r"[\w@%+=:,./${}-]*")
_COMMENTED_OPENING = re.compile(r"""#[^=]*= *(["'`])(?!.*\1)""")
_WRAPPED = re.compile(r"(.*=)?[A-Za-z0-9+/]{32,}")  # a line that base64 or base32 may go on from
_CUT_IN_A_TOKEN = re.compile(r"\S{39,}[\w+/-]")
_WORD = re.compile(r"(?:[A-Z]{1,16}|[A-Z]?[a-z]{1,16}(?:[A-Z][a-z]{2,16})*|[A-Z]\d[A-Z]|)\d{0,4}")
_NEVER = "\0"  # a closing delimiter that never matches, since files with a NUL are rejected as binary

_TEXT = PLACEHOLDER.ljust(32, "-")  # programs often require keys of at least 32 characters
_FIRST_PORT = 8000
_KINDS = {
    re.compile(pattern, re.IGNORECASE | re.DOTALL): made_up
    for pattern, made_up in {
        r"": "",
        r"true|false|yes|no|on|off": "false",
        r"-?[0-9]+(\.[0-9]+)?": "1",
        r"\[.*\]": "[]",
        r"\{.*\}": "{}",
        r"https?://.*": "http://localhost",
        r"wss?://.*": "ws://localhost",
        r"(postgres(ql)?|psql|pgsql)(\+\w+)?://.*": "postgresql://localhost/placeholder",
        r"mysql(\+\w+)?://.*": "mysql://localhost/placeholder",
        r"mongodb(\+\w+)?://.*": "mongodb://localhost/placeholder",
        r"sqlite(\+\w+)?://.*": "sqlite:////tmp/placeholder.sqlite3",
        r"rediss?://.*": "redis://localhost",
        r"amqps?://.*": "amqp://localhost",
        r"smtps?(\+\w+)?://.*": "smtp://localhost",
        r"[\w.+-]+@[\w-]+(\.[\w-]+)+": "placeholder@example.com",
    }.items()
}


def _bindings(content: bytes) -> list[Binding] | None:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8", "replace").removeprefix("\ufeff")
    return None if _NEVER in text else list(parse_stream(io.StringIO(text, newline=None)))


def _kind(value: str) -> str:
    return next((made_up for pattern, made_up in _KINDS.items() if pattern.fullmatch(value)), _TEXT)


def _made_up(name: str, value: str, ports: Iterator[int]) -> str:
    """A placeholder of the same type as `value`, so that a program which validates its settings still accepts it."""
    kind = _kind(value)
    words = name.upper().split("_")
    if kind == "1" and "PORT" in words:
        return str(next(ports))
    return "localhost" if kind == _TEXT and words[-1] in ("HOST", "HOSTS", "HOSTNAME") else kind


def _spelt_value(binding: Binding) -> str:
    return binding.original.string.partition("=")[2].strip()


def _quoted(example: Binding) -> str:
    value = example.value or ""
    if _spelt_value(example).startswith("'") and "'" not in value and "\\" not in value:
        return f"'{value}'"
    return value if _BARE.fullmatch(value) else '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _left_open(binding: Binding) -> str | None:
    """The closing delimiter, if a shell or another parser could read the next lines as a continuation of this value.

    Returns `_NEVER` if the end of the value cannot be determined.
    """
    text = binding.original.string.strip()
    if binding.value is None and text.startswith("#"):
        return opening[1] if (opening := _COMMENTED_OPENING.match(text)) else None
    if binding.value is not None:
        if _spelt_value(binding).startswith(("'", '"')):
            # A shell ends 'C:\' at that quote, and the parser at the next one, which may open another value.
            return _NEVER if re.search(r"""\\["'].*\n""", text) else None
        text = binding.value
    if "-----BEGIN" in text and "-----END" not in text:
        return "-----END"
    if text.startswith("`") and text.count("`") == 1:
        return "`"
    in_quotes = any(text.count(quote) % 2 for quote in "\"'`") or (binding.error and re.search("[\"']", text))
    in_brackets = text.startswith(("{", "[", "(", "$(")) and sum(map(text.count, "{[(")) > sum(map(text.count, "}])"))
    return _NEVER if in_quotes or in_brackets or text.endswith("\\") or text in ("|", ">") or "<<" in text else None


def _is_surely_a_name(name: str, binding: Binding, before: str) -> bool:
    """The last line of a multi-line value can look like an assignment: base64 ends in `=`, other text in a quote."""
    spelt = _spelt_value(binding) if binding.value else re.sub(r"(?s)\s*#.*", "", _spelt_value(binding))
    if re.fullmatch(r"=+(\s+#.*)?", spelt) or (not spelt and "_" not in name and _WRAPPED.fullmatch(before)):
        return False
    if _CUT_IN_A_TOKEN.fullmatch(before) and (
        spelt.startswith("=") or not all(map(_WORD.fullmatch, re.split("[_.-]", name)))
    ):
        return False
    closes = spelt.endswith(tuple("\"'`")) and _left_open(binding)
    return not closes and bool(spelt or _USUAL_NAME.fullmatch(name))


def with_placeholders(content: bytes, examples: Iterable[bytes] = ()) -> bytes | None:
    """The file with placeholders, or None if it is binary.

    `examples` are public files such as .env.example, and the first that defines a name supplies its value. That value
    is used whether or not it equals the real one, so nobody can test a guess by committing it.
    """
    if (bindings := _bindings(content)) is None:
        return None
    public: dict[str, Binding] = {}
    for example in examples:
        public = {each.key: each for each in _bindings(example) or () if each.key} | public
    ports = itertools.count(_FIRST_PORT)
    lines = []
    closer = None
    before = ""
    left_out = 0
    for binding in bindings:
        name, value, text = binding.key or "", binding.value, binding.original.string.strip()
        is_safe = name in public or (closer is None and _is_surely_a_name(name, binding, before))
        if value is not None and is_safe and _NAME.fullmatch(name):
            known = public.get(name)
            fits = known and known.value and _kind(value) in (_TEXT, _kind(known.value))
            shown = _quoted(known) if known and fits else _made_up(name, value, ports)
            lines.append(f"{'export ' if text.split()[0] == 'export' != name else ''}{name}={shown}\n")
        elif text and not text.startswith("#"):
            left_out = left_out or binding.original.line + re.split(r"\S", binding.original.string)[0].count("\n")
        before = text
        if closer is None:
            closer = _left_open(binding)
        elif closer in text:
            closer = None if text.endswith((closer, "-----")) and text.count(closer) == 1 else _NEVER
    if left_out:
        lines.append(f"# What may be part of a value is left out, first at line {left_out} of the real file.\n")
    return HEADER + "".join(lines).encode()
