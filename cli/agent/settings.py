"""Reads an agent's files of settings."""

import functools
import io
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import dotenv
import json5
import msgspec

from intentcage.protocol.errors import IntentcageError

LARGEST = 64 * 2**20


def read(path: Path, parse: Callable[[str], Any]) -> tuple[str, dict[str, Any]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            if len(text := file.read(LARGEST + 1)) > LARGEST:
                raise ValueError(f"it has more than {LARGEST >> 20}MiB")
        return text, msgspec.convert(parse(text) if text.strip() else {}, dict[str, Any])
    except FileNotFoundError:
        return "", {}
    except (OSError, ValueError, RecursionError) as problem:
        raise IntentcageError(f"cannot read {path}: {getattr(problem, 'strerror', problem)}") from None


def table(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        settings = found if isinstance(found := settings.get(key), dict) else {}
    return dict(settings)


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    return dict(lower) | {
        key: merged(table(lower, key), value) if isinstance(value, dict) else value for key, value in upper.items()
    }


def json_with_comments(text: str) -> Any:
    return json5.loads(text)


def variables(text: str) -> dict[str, str]:
    """Of a file such as .env."""
    return {name: x for name, x in dotenv.dotenv_values(stream=io.StringIO(text), interpolate=False).items() if x}


def expanding(environ: Mapping[str, str], *, bare: bool = True) -> Callable[[str], str]:
    """Fills in ${NAME} and ${NAME:-default}, and with `bare` $NAME too."""

    def value(found: re.Match[str]) -> str:
        if found[3] and not bare:
            return found[0]
        return environ.get(found[1] or found[3]) or (found[0] if found[2] is None else found[2])

    return functools.partial(re.sub, r"\$\{(\w+)(?::-([^}]*))?\}|\$(\w+)", value)


def headers(lines: Iterable[str]) -> dict[str, str]:
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines) if value.strip()}


def _places(words: list[str], names: tuple[str, ...]) -> list[int]:
    options = words[: words.index("--")] if "--" in words else words
    return [at for at, word in enumerate(options) if word.partition("=")[0] in names]


def option(words: list[str], *names: str) -> str | None:
    """The last value that a command line gives it."""
    for at in _places(words, names)[-1:]:
        return words[at].partition("=")[2] or next(iter(words[at + 1 :]), None)
    return None


def without(words: list[str], *names: str) -> list[str]:
    gone = {each for at in _places(words, names) for each in (at, at + ("=" not in words[at]))}
    return [word for at, word in enumerate(words) if at not in gone]
