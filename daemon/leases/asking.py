"""An intent on its way to a lease: as it was asked for, and as it was admitted."""

import enum
from collections.abc import Iterator, Sequence

import msgspec

from intentcage.policy.intents import Rights
from intentcage.policy.usage import Listing
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.records import text
from intentcage.protocol.oversight import HeldCall
from intentcage.protocol.redaction import redacted

_LOGGED_TEXT = 16384
_LOGGED_PARAMETERS = 64


class By(enum.StrEnum):
    CONTROLLER = "controller"
    INFERRED = "inferred"
    AGENT = "agent"
    DENIAL = "denial"
    USE = "use"


class Asking(msgspec.Struct, frozen=True):
    intent: messages.Intent
    command: str | None
    descriptor: int | None = None
    by: By = By.CONTROLLER
    held: HeldCall | None = None
    only_declared: bool = False  # the command gets only what its controller declares
    argv: Sequence[str] = ()  # of the command, as others may see it
    trace: str | None = None
    inference: messages.Inference | None = None  # of the command that it comes with
    may_ask: bool = False  # on use: whether a person may be asked, if the rule says so
    instead: messages.Intent | None = None  # what they can give in its place
    for_file: bool = False  # on use: as if it were declared for one file, and only until that is closed

    @classmethod
    def of(
        cls,
        intent: messages.Intent,
        fds: Iterator[int],
        command: str | None,
        argv: Sequence[str] = (),
        trace: str | None = None,
    ) -> "Asking":
        fd = None
        if "fd" in (intent.params or {}) and (fd := next(fds, None)) is None:
            raise IntentcageError("an intent has the parameter fd, but no descriptor came with the call")
        return cls(intent, command, fd, By.INFERRED if intent.inferred else By.CONTROLLER, argv=argv, trace=trace)

    @property
    def held_call(self) -> str | None:
        return f"{self.held.access} {text(self.held.target)}" if self.held else None

    def logged(self, rule: str) -> tuple[str, dict[str, list[str]], str, str, str | None, str]:
        """The fields of `records.Asked`."""
        asked = list((self.intent.params or {}).items())[:_LOGGED_PARAMETERS]
        params = {text(key[:_LOGGED_TEXT]): [text(value[:_LOGGED_TEXT]) for value in values] for key, values in asked}
        name = text(self.intent.name[:_LOGGED_TEXT])
        why = text((self.intent.why or "")[:_LOGGED_TEXT])
        return name, params, why, self.by, self.command, rule


class Admitted(msgspec.Struct, frozen=True):
    """An intent that may become a lease."""

    asking: Asking
    rights: Rights
    with_command: bool
    digest: str  # of the rules that gave these rights
    approved: frozenset[str] = frozenset()  # the rules that wanted a yes, and got it
    request: str | None = None
    in_mandate: bool = False
    tried: Rights | None = None  # what the rules on trial would give


def without_secrets(intent: messages.Intent, secrets: Sequence[str] = ()) -> messages.Intent:
    """A `why` that is too long is left for the rules to refuse."""
    why = intent.why
    return msgspec.structs.replace(intent, why=why and redacted(why[:_LOGGED_TEXT], secrets))


def as_logged(listing: Listing) -> Listing:
    return {name: list(map(text, some)) for name, some in listing.items()}
