"""All the rules of one daemon, and which of them hold for a caller."""

import msgspec

from intentcage.policy.oversight import Person
from intentcage.policy.rules import Rules


class CallerRules(msgspec.Struct, frozen=True):
    name: str
    uids: frozenset[int]
    gids: frozenset[int]
    rules: Rules


class Rulebook(msgspec.Struct, frozen=True):
    default: Rules
    choices: tuple[CallerRules, ...] = ()
    files: tuple[str, ...] = ()  # every file and folder that it was read from. No lease reaches them

    @property
    def all(self) -> list[Rules]:
        return [self.default, *(choice.rules for choice in self.choices)]

    def for_caller(self, person: Person) -> Rules:
        """A choice by user beats one by group. Order never matters, so two of a kind raise ValueError."""
        found = [choice for choice in self.choices if person.uid in choice.uids]
        found = found or [choice for choice in self.choices if person.gids & choice.gids]
        if len(found) > 1:
            names = " and ".join(sorted(choice.name for choice in found))
            raise ValueError(f"the user {person.uid} fits {names}. Name that user in one of them.")
        return found[0].rules if found else self.default
