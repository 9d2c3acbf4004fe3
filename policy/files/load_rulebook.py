"""Reads a whole rulebook: the first file, those that it includes, and the rules of particular callers."""

from typing import NamedTuple

from msgspec.structs import replace

from intentcage.policy.files import examples, load, sets
from intentcage.policy.files.document import Document, Table, string
from intentcage.policy.files.examples import Example
from intentcage.policy.files.includes import FileReader, Gatherer, beside
from intentcage.policy.files.source import RulesError, Source
from intentcage.policy.files.values import group_id, user_id
from intentcage.policy.rulebook import CallerRules, Rulebook
from intentcage.policy.rules import Rules


class Part(NamedTuple):
    """The rules of some callers, with what `rules check` and `rules test` need besides."""

    rules: Rules
    document: Document
    examples: tuple[Example, ...]


class Loaded(NamedTuple):
    rulebook: Rulebook
    parts: list[Part]  # the default first


def _part(document: Document, main: Part | None = None) -> Part:
    rules = load.rules_of(document, main.rules, sets.own(main.document)) if main else load.rules_of(document)
    return Part(rules, document, examples.read(document.top))


def _chosen(gatherer: Gatherer, main: Part, name: str, table: Table) -> Part | None:
    if "rules" not in table and table.sound("rules"):
        table.complain(None, 'needs `rules`, the file that holds for them, such as rules = "analysts.toml"')
    naming = main.document.origin(("callers", name))
    source = table.value("rules", lambda value: gatherer.source(beside(naming, string(value))), None)
    if source is None:
        return None
    if source in main.document.sources:
        table.complain("rules", f"{source.name} holds for every caller already. Name a file of their own.")
        return None
    document = gatherer.document(source)
    if "callers" in document.top:
        document.top.complain("callers", f"only {main.document.sources[0].name} and what it includes choose rules")
    return _part(document, main)


def load_rulebook(raw: bytes, path: str, reader: FileReader) -> Loaded:
    """Raises RulesError with every error of every file."""
    gatherer = Gatherer(reader)
    main = _part(gatherer.document(gatherer.begin(Source(raw, path))))
    parts = [main]
    choices = list[CallerRules]()
    for name, table in sorted(main.document.top.tables("callers"), key=lambda entry: entry[0]):
        table.only("users", "groups", "rules")
        uids = frozenset(table.each("users", user_id))
        gids = frozenset(table.each("groups", group_id))
        if not uids and not gids and table.sound("users", "groups"):
            table.complain(None, "holds for nobody. Give it `users` or `groups`.")
        for other in choices:
            for key, shared in (("users", uids & other.uids), ("groups", gids & other.gids)):
                if shared:
                    table.complain(key, f"{other.name} has the id {min(shared)} too. Keep it in one of them.")
        if part := _chosen(gatherer, main, name, table):
            parts.append(part)
        choices.append(CallerRules(f"callers.{name}", uids, gids, part.rules if part else Rules()))
    if gatherer.problems:
        raise RulesError(*gatherer.problems)
    default = main.rules
    if choices:  # a reload is logged with this one digest
        default = replace(default, digest=load.digest(*(part.rules.digest.encode() for part in parts)))
    return Loaded(Rulebook(default, tuple(choices), tuple(gatherer.paths)), parts)
