"""What a daemon was started with, and all that it reads from the disk at its start and at each reload."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from intentcage.daemon import rules_file
from intentcage.daemon.network_settings import NetworkSettings
from intentcage.kernel.files import links_and_end
from intentcage.policy.rulebook import Rulebook


class Configuration(NamedTuple):
    book: Rulebook
    outsides: dict[str, NetworkSettings]  # by the digest of their rules
    own_files: list[bytes]


class Settings(NamedTuple):
    rules: str | None
    log: str | None
    socket: str | None  # None: it is embedded
    environ: Mapping[str, str]
    operators: int | None = None

    def load(self) -> Configuration:
        book = rules_file.read(self.rules)
        outsides = {rules.digest: NetworkSettings(rules, self.environ) for rules in book.all}
        named = (*book.files, self.log, self.socket, *(path for each in outsides.values() for path in each.files))
        return Configuration(
            book, outsides, sorted({each for path in named if path for each in links_and_end(os.fsencode(path))})
        )
