"""Reads a row's files of settings, and gives a sandbox what of them, and of the caller's variables, may go inside."""

import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from intentcage.client.packages.expansion import Expansion
from intentcage.client.packages.files import existing, text_of
from intentcage.client.packages.formats import FORMATS
from intentcage.client.packages.found import Found
from intentcage.client.packages.lookup import Lookup, fits, folded
from intentcage.client.packages.sieve import Sieve
from intentcage.protocol.tools import Settings, Tool

_LONGEST_NAME = 64  # in a sandbox's home
_CONFIG_HOME = "$XDG_CONFIG_HOME/"


class File(NamedTuple):
    part: Settings
    path: str
    text: str | None  # None if it cannot be read


def _paths(part: Settings, lookup: Lookup) -> list[str]:
    found = []
    for template in part.paths:
        choices = ([path for each in lookup.filled(one) for path in existing(each)] for one in template.split("|"))
        found += next(filter(None, choices), [])
    return list(dict.fromkeys(found))


def read(found: Found, row: Tool, lookup: Lookup) -> list[File]:
    """Their settings go to `lookup`. The tool itself says what is wrong with a file that we cannot read."""
    environ = lookup.variables.environ
    expansion = Expansion(row.expands, environ)
    files = []
    for part in row.settings.values():
        if lookup.holds(part.unless):
            continue
        format = FORMATS[part.format]
        texts = [(path, found.settings_in(path)) for path in _paths(part, lookup)]
        for path, text in texts + [("", each) for each in lookup.values(part.text)]:
            try:
                if "\0" in text:
                    raise ValueError
                if text.strip():
                    text = format.completed(text, path, found.settings_in)
                    lookup.add(format.decoded(expansion.of_tree(format.read(text))), beside=row.adds_up)
                    files.append(File(part, path, text))
            except (ValueError, RecursionError):
                files.append(File(part, path, None))
        if size := len(part.prefix):
            given = {
                name[size:]: value for name, value in environ.items() if folded(name[:size]) == folded(part.prefix)
            }
            lookup.add(format.decoded(given))
    return files


def _carry_files(found: Found, row: Tool, files: list[File], expansion: Expansion, secrets: Collection[str]) -> None:
    places: dict[tuple[str, Settings], list[File]] = {}
    for file in files:
        if file.part.inside:
            name = re.sub(r"[^\w.-]|^\.", "_", os.path.basename(file.path)[-_LONGEST_NAME:], flags=re.ASCII)
            places.setdefault((file.part.inside.replace("*", name), file.part), []).append(file)
    for (name, part), same in places.items():
        if unread := [file.path for file in same if file.text is None]:
            # So that the tool stops inside too.
            found.add_file(name, f"intentcage could not read {unread[0]} as {part.format}")
        else:
            sieve = Sieve(row, part, expansion, secrets)
            found.add_file(name, FORMATS[part.format].inside([file.text or "" for file in same], sieve))


def _carry_variables(found: Found, row: Tool, lookup: Lookup, secrets: Collection[str]) -> None:
    sieve = Sieve(row, Settings(), Expansion("", {}), secrets)
    environ = lookup.variables.environ
    for pattern in row.variables:
        start, star, _ = pattern.partition("*")
        in_any_case = star and start.islower()  # as npm reads its own
        for name, value in environ.items() if star else [(pattern, environ[pattern])] if pattern in environ else ():
            if fits(pattern, name.lower() if in_any_case else name):
                key = name[len(start) :] if pattern == start + "*" else name
                if sieve.wants((name,)) and (plain := sieve.value((key or name,), value)) is not None:
                    found.env.setdefault(name, plain)


def _above(found: Found, names: Collection[str]) -> Iterator[str]:
    """A folder above may have been a workspace itself, so a link counts only in the home."""
    folder = found.real_workspace if names else "/"
    while (folder := os.path.dirname(folder)) != "/":
        for path in (f"{folder}/{name}" for name in names):
            if os.path.isfile(path) and (folder == os.path.realpath(found.home) or not os.path.islink(path)):
                yield path


def carry(found: Found, row: Tool, lookup: Lookup, files: list[File], secrets: Collection[str]) -> None:
    _carry_files(found, row, files, Expansion(row.expands, lookup.variables.environ), secrets)
    _carry_variables(found, row, lookup, secrets)
    for template in row.copies:
        name = template.replace(_CONFIG_HOME, ".config/").removeprefix("~/")
        found.add_file(name, "".join(map(text_of, lookup.filled(template))))
    for template in row.authorities:
        for path in lookup.paths(template):
            found.trust(path)
    found.trees += [path for template in row.shows for path in lookup.paths(template)]
    found.trees += _above(found, row.above)
