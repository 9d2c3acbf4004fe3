"""INI files as Python's configparser reads them, and Mercurial's, which can include others."""

import io
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.trees import Tree

if TYPE_CHECKING:
    from configparser import RawConfigParser

_MOST_INCLUDED = 32


class Ini(Format):
    _delimiters: tuple[str, ...] = ("=", ":")

    def _parser(self) -> "RawConfigParser":
        import configparser

        parser = configparser.RawConfigParser(strict=False, delimiters=self._delimiters, default_section="\0")
        parser.optionxform = str  # type: ignore[assignment, method-assign]
        return parser

    def read(self, text: str) -> Tree:
        import configparser

        try:
            (parser := self._parser()).read_string(text)
        except configparser.Error:
            raise ValueError from None
        return {name: dict(parser[name]) for name in parser.sections()}

    def write(self, table: dict[str, Tree]) -> str:
        (parser := self._parser()).read_dict(table)
        parser.write(text := io.StringIO())
        return text.getvalue()


class Hgrc(Ini):
    _delimiters = ("=",)

    def completed(self, text: str, path: str, text_of: Callable[[str], str]) -> str:
        seen = [path]

        def lines(text: str, path: str, section: str) -> str:
            found = []
            for line in text.splitlines():
                if heading := re.match(r"\[[^\[]+\]", line):
                    section = heading[0]
                if named := re.match(r"%include\s+(.*\S)", line):
                    other = named[1] if named[1][0] in "~$" else os.path.join(os.path.dirname(path), named[1])
                    if other not in seen and len(seen) <= _MOST_INCLUDED:
                        seen.append(other)
                        found += [lines(text_of(other), other, section), section]
                elif not line.startswith("%unset"):
                    found.append(line)
            return "\n".join(found)

        return lines(text, path, "")
