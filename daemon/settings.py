"""What a daemon was started with, and all that it reads from the disk at its start and at each reload."""

import copy
import functools
import os
import pickle
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from intentcage.daemon import agent_rule, receivers, rules_file
from intentcage.daemon.host import host
from intentcage.daemon.network_settings import NetworkSettings
from intentcage.daemon.state import state_folder
from intentcage.kernel.files import links_and_end
from intentcage.monitor.requests import NOBODY, Confine
from intentcage.policy.files.load import load
from intentcage.policy.files.show import with_origins
from intentcage.policy.files.source import RulesError
from intentcage.policy.oversight import Person, Receiver
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError, causes
from intentcage.protocol.messages import Agent, CreateSandbox, TrialRules
from intentcage.protocol.words import as_bytes, os_bytes

_RESTART = "restart the daemon."


def _packed(rules: Rules) -> Callable[[], Rules]:
    return functools.partial(pickle.loads, pickle.dumps(rules))


class OnTrial(NamedTuple):
    """Rules that are judged beside those in force."""

    file: str
    rules: Rules
    digest: str | None  # None: they came with one sandbox
    packed: Callable[[], Rules]

    @classmethod
    def given(cls, trial: TrialRules) -> "OnTrial":
        """Nothing that they name is read or run."""
        try:
            rules = load(as_bytes(trial.text), trial.file)
        except RulesError as problem:
            raise IntentcageError(str(problem)) from None
        rules = rules if trial.origins is None else with_origins(rules, trial.origins)
        return cls(trial.file, rules, None, _packed(rules))


class InForce(NamedTuple):
    """What holds for one caller's sandboxes, until the next reload."""

    rules: Rules
    network: NetworkSettings
    own_files: list[bytes]  # the daemon's rules, log, socket and credentials. No lease reaches them
    packed: Callable[[], Rules]  # for a child. To pickle the rules anew for each would slow every start
    trial: OnTrial | None = None

    def for_request(self, request: CreateSandbox) -> "InForce":
        """With the sandbox's own limits, as far as they are lower."""
        floor = self.rules.floor
        asked = {
            key: min(value, getattr(floor.limits, key))
            for key in ("memory", "cpus")
            if (value := getattr(request, key))
        }
        floor = replace(floor, limits=replace(floor.limits, **asked), stated=floor.stated.union(asked))
        return (self._replace(rules=replace(self.rules, floor=floor)) if asked else self)._for_agent(request.agent)

    def _for_agent(self, given: Agent | None) -> "InForce":
        """With the intent of a whole agent's own process."""
        if given is None:
            return self
        try:
            tools = os_bytes(given.tools, "the socket of the agent's tools")
            rule = agent_rule.own_rule(given.models, tools, self.rules.network)
        except ValueError as problem:
            raise IntentcageError(f"the agent cannot have that model: {problem}") from None
        network = self.network
        if not network.opens_tls:
            network = copy.copy(network)
            network.opens_tls = True
        trial = self.trial
        if trial:
            trial = trial._replace(rules=(tried := agent_rule.with_rule(trial.rules, rule)), packed=_packed(tried))
        rules = agent_rule.with_rule(self.rules, rule)
        return self._replace(rules=rules, network=network, packed=_packed(rules), trial=trial)


class Configuration(NamedTuple):
    rulebook: Rulebook
    networks: dict[str, NetworkSettings]  # by the digest of their rules
    own_files: list[bytes]
    pickles: dict[str, bytes]  # by digest too
    trial: Rulebook | None = None
    trial_file: str = ""
    signing: Mapping[Receiver, tuple[bytes, ...]] = {}  # each receiver, with its keys
    read: tuple[str, ...] = ()  # all files and folders that it was read from

    def for_caller(self, person: Person) -> InForce:
        try:
            rules = self.rulebook.for_caller(person)
        except ValueError as problem:
            raise IntentcageError(f"the rules do not say which of them are yours: {problem}") from None
        packed = functools.partial(pickle.loads, self.pickles[rules.digest])
        return InForce(rules, self.networks[rules.digest], self.own_files, packed, self._trial_for(person))

    def _trial_for(self, person: Person) -> OnTrial | None:
        if self.trial is None:
            return None
        try:
            rules = self.trial.for_caller(person)
        except ValueError:  # they would refuse this caller everything
            return OnTrial(self.trial_file, Rules(), None, Rules)
        return OnTrial(
            self.trial_file, rules, rules.digest, functools.partial(pickle.loads, self.pickles[rules.digest])
        )

    @property
    def all(self) -> list[Rules]:
        return [*self.rulebook.all, *(self.trial.all if self.trial else ())]


class Settings(NamedTuple):
    rules: str | None
    log: str | None
    socket: str | None  # None: it is embedded
    environ: Mapping[str, str]
    operators: int | None = None
    spares: int = 1
    trial_rules: str | None = None

    def load(self) -> Configuration:
        rulebook = rules_file.read(self.rules)
        networks = {rules.digest: NetworkSettings(rules, self.environ) for rules in rulebook.all}
        named = (*rulebook.files, self.log, self.socket, *(path for each in networks.values() for path in each.files))
        own_files = {each for path in named if path for each in links_and_end(os.fsencode(path))}
        every = {receiver for rules in rulebook.all for receiver in rules.oversight.receivers}
        own_files.update(path for receiver in every for path in receivers.files_of(receiver))
        signing = {receiver: receivers.checked(receiver, self.environ) for receiver in every}
        trial = None if self.trial_rules is None else rules_file.read(self.trial_rules)
        pickles = {rules.digest: pickle.dumps(rules) for rules in (*(trial.all if trial else ()), *rulebook.all)}
        read = (
            *rulebook.files,
            *(trial.files if trial else ()),
            *(path for each in networks.values() for path in (*each.files, *each.authority_files)),
            *(path for receiver in every for path in (receiver.secret_file, *receiver.program[:1]) if path),
        )
        tried = trial, self.trial_rules or ""
        return Configuration(rulebook, networks, sorted(own_files), pickles, *tried, signing, read)

    def load_again(self, before: Configuration) -> Configuration:
        """In a thread of its own."""
        confined = host().confined_to
        try:
            with host().reading_settings():
                loaded = self.load()
        except OSError as problem:
            raise IntentcageError(f"cannot read them: {problem.strerror}") from None
        except IntentcageError as problem:
            if confined and any(isinstance(each, PermissionError | FileNotFoundError) for each in causes(problem)):
                raise IntentcageError(
                    f"{str(problem).rstrip('.')}. If it is new, and closed to other users, {_RESTART}"
                ) from None
            raise
        for receiver in loaded.signing if confined else ():
            wanted = receivers.for_monitor(receiver)
            if confined and receiver.program and wanted.user != NOBODY and wanted not in confined.receivers:
                raise IntentcageError(f"{receiver.rule}: to run a new program as another user than nobody, {_RESTART}")
        # We may be unable to see that one of them is still there.
        return loaded._replace(own_files=sorted({*before.own_files, *loaded.own_files})) if confined else loaded

    def own_files(self, loaded: Configuration) -> Confine:
        def whole(path: str) -> bytes:
            return os.fsencode(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))

        programs = tuple(receivers.for_monitor(each) for each in loaded.signing if each.program)
        settings = tuple(dict.fromkeys(map(whole, loaded.read)))
        return Confine(state_folder(self.environ), whole(self.log) if self.log else None, settings, programs)
