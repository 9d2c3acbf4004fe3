"""What a daemon was started with, and all that it reads from the disk at its start and at each reload."""

import functools
import os
import pickle
from collections.abc import Callable, Mapping
from typing import NamedTuple

from intentcage.daemon import rules_file
from intentcage.daemon.network_settings import NetworkSettings
from intentcage.kernel.files import links_and_end
from intentcage.policy.oversight import Person
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError


class InForce(NamedTuple):
    """What holds for one caller's sandboxes, until the next reload."""

    rules: Rules
    network: NetworkSettings
    own_files: list[bytes]  # the daemon's rules, log, socket and credentials. No lease reaches them
    packed: Callable[[], Rules]  # for a child. To pickle the rules anew for each would slow every start


class Configuration(NamedTuple):
    rulebook: Rulebook
    networks: dict[str, NetworkSettings]  # by the digest of their rules
    own_files: list[bytes]
    pickles: dict[str, bytes]  # by digest too

    def for_caller(self, person: Person) -> InForce:
        try:
            rules = self.rulebook.for_caller(person)
        except ValueError as problem:
            raise IntentcageError(f"the rules do not say which of them are yours: {problem}") from None
        packed = functools.partial(pickle.loads, self.pickles[rules.digest])
        return InForce(rules, self.networks[rules.digest], self.own_files, packed)


class Settings(NamedTuple):
    rules: str | None
    log: str | None
    socket: str | None  # None: it is embedded
    environ: Mapping[str, str]
    operators: int | None = None
    spares: int = 1

    def load(self) -> Configuration:
        rulebook = rules_file.read(self.rules)
        networks = {rules.digest: NetworkSettings(rules, self.environ) for rules in rulebook.all}
        named = (*rulebook.files, self.log, self.socket, *(path for each in networks.values() for path in each.files))
        own_files = {each for path in named if path for each in links_and_end(os.fsencode(path))}
        pickles = {rules.digest: pickle.dumps(rules) for rules in rulebook.all}
        return Configuration(rulebook, networks, sorted(own_files), pickles)
