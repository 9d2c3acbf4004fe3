"""What callers hand to a client, and what they get back."""

import copy
import datetime
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import msgspec

from intentcage.client.stage import Paths
from intentcage.protocol import messages, words
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import ChangedPath, LeaseEnd

Duration = float | str | datetime.timedelta


def seconds(duration: Duration | None) -> float | None:
    if isinstance(duration, str):
        from intentcage.protocol.units import parse_duration

        try:
            return parse_duration(duration)
        except ValueError as problem:
            raise IntentcageError(str(problem)) from None
    return duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration


def size(given: int | str | None) -> int | None:
    if isinstance(given, str):
        from intentcage.protocol.units import parse_size

        try:
            return parse_size(given)
        except ValueError as problem:
            raise IntentcageError(str(problem)) from None
    return given


def new_session(kind: str) -> str:
    return f"{kind}-{datetime.date.today():%m%d}-{os.urandom(3).hex()}"


def literal(path: str) -> str:
    """The pattern for one path. A first `./` keeps `~` and `{` from meaning anything."""
    pattern = re.sub(r"[\\*,]|^ | $", r"\\\g<0>", path)
    return ("./" if pattern.startswith(("~", "{")) else "") + pattern


def as_text(value: object) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return str(value.fileno() if hasattr(value, "fileno") else value)


class How(msgspec.Struct, frozen=True):
    """The arguments that every `undo()` has."""

    paths: Paths
    force: bool
    dry_run: bool


class Intent:
    """What a step is for: `Intent("edit", paths=["src/**"], ttl=30, why="fix the parser")`.

    A parameter is one value or a list of them. `fd` is a descriptor's number, or anything with a `fileno()`.
    """

    def __init__(self, name: str, /, *, why: str | None = None, **params: object) -> None:
        self.name = name
        self.why = why
        self.params: dict[str, list[str]] = {}
        self.inferred = False
        self._kept = params.get("fd")  # so that the file stays open
        for key, value in params.items():
            if isinstance(value, Iterable) and not isinstance(value, str | bytes) and not hasattr(value, "fileno"):
                self.params[key] = [as_text(each) for each in value]
            elif value is not None:
                self.params[key] = [as_text(value)]

    @classmethod
    def parse(cls, text: str, why: str | None = None) -> "Intent":
        """From the command line's form, such as `edit paths=a.txt,src/** ttl=30s`."""
        return cls.of(words.parse_intent(text, why))

    @classmethod
    def of(cls, message: messages.Intent) -> "Intent":
        return cls(message.name, why=message.why, **(message.params or {}))

    def as_inferred(self) -> "Intent":
        """The same intent, which the log marks as one that nobody declared."""
        twin = copy.copy(self)
        twin.inferred = True
        return twin

    def message(self) -> messages.Intent:
        return messages.Intent(self.name, self.params, self.why, self.inferred or None)

    def __str__(self) -> str:
        return words.format_intent(self.message())

    def __repr__(self) -> str:
        named = {**self.params, **({"why": self.why} if self.why else {})}
        return f"Intent({', '.join([repr(self.name), *(f'{key}={value!r}' for key, value in named.items())])})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Intent) and (self.name, self.params, self.why) == (other.name, other.params, other.why)

    def __hash__(self) -> int:
        return hash(self.name)


class InferredIntents(list[Intent]):
    """What `infer` returns. A command that is given this very list gets leases on use too, and with a copy none."""

    def __init__(self, intents: Iterable[Intent] = (), inference: messages.Inference | None = None) -> None:
        super().__init__(intents)
        self.inference = inference

    @staticmethod
    def inference_of(intents: object) -> messages.Inference | None:
        return intents.inference if isinstance(intents, InferredIntents) else None

    @classmethod
    def like(cls, inferred: object, intents: Iterable[Intent]) -> "InferredIntents":
        """Other intents for the command that those were inferred for."""
        return cls(intents, cls.inference_of(inferred))


class Denial(msgspec.Struct, frozen=True):
    access: str
    target: str
    rule: str
    reason: str
    hint: str
    intent: Intent | None
    """The narrowest intent that would help."""
    minor: bool
    """Programs usually shrug it off. Minor denials come last."""
    count: int
    needs_user: bool = False
    """That intent lies outside the mandate, so only a person can allow it."""
    instead: Intent | None = None
    """For a dotenv file: the intent that shows it with placeholders."""


class Lack(msgspec.Struct, frozen=True):
    note: str
    """One of the result's `notes`, about something that the host has."""
    intents: list[Intent]
    """Each would reach it. The narrowest comes first."""
    needs_user: bool


class Result(msgspec.Struct, frozen=True, dict=True):
    exit_code: int
    """The command's status, 128 + the signal that ended it, or 124 after a timeout."""
    stdout: bytes
    stderr: bytes
    stdout_truncated: bool
    stderr_truncated: bool
    signal: int | None
    timed_out: bool
    killed: str | None
    """Why intentcage or a limit ended the command, if one did."""
    denials: list[Denial]
    denials_omitted: int
    lease_ends: list[LeaseEnd]
    limits: list[str] = []
    """Each limit that the command hit, in words."""
    changes: list[ChangedPath] = []
    """What it made, changed, moved and removed in the workspace and elsewhere on the host."""
    changes_omitted: int = 0
    still_running: list[str] = []
    """Its programs that were still running when its leases ended."""
    startup_files: list[str] = []
    """The files that it has installed and that Python runs at every start, such as `.pth` files."""
    notes: list[str] = []
    """That it has read placeholders. If it failed: what it seems to have missed, that a sandbox lacks on purpose."""
    cwd: str | None = None
    """For a shell's command: the folder in which it ended, unless it was killed."""
    unforeseen: list[str] = []
    """The changed paths that neither the command line nor a declared intent named, less outputs."""
    selector: str | None = None
    """Names the command for `intentcage undo --command`."""
    background: list[str] = []
    """The programs that an inferred command has left running, with their leases on use."""
    lacks: list[Lack] = []
    image_changes: list[messages.ImageChange] = []
    """How many paths it has changed in its image outside the workspace, by folder."""

    def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Any:
        """Put back what the command changed. Returns an `Undone`, which the async client's caller awaits."""
        if "_undo" not in self.__dict__:
            raise IntentcageError("this result is a copy, which has no client. Use the client's undo().")
        return self.__dict__["_undo"](How(paths, force, dry_run))

    def undone_by(self, undo: Callable[[How], object]) -> Self:
        """For the clients. It is no field, so that a result can be compared, copied and encoded."""
        self.__dict__["_undo"] = undo
        return self

    @property
    def truncated(self) -> bool:
        return self.stdout_truncated or self.stderr_truncated

    @classmethod
    def of(
        cls, outcome: messages.Outcome, out: bytes = b"", err: bytes = b"", cut: tuple[bool, bool] = (False, False)
    ) -> "Result":
        told = msgspec.structs.asdict(outcome)
        told["denials"] = [denial_of(denial) for denial in outcome.denials]
        told["lacks"] = [Lack(each.note, list(map(Intent.of, each.intents)), each.needs_user) for each in outcome.lacks]
        return cls(stdout=out, stderr=err, stdout_truncated=cut[0], stderr_truncated=cut[1], **told)


class Cell(Result, frozen=True, kw_only=True):
    """An interpreter's answer. `exit_code` is 1 after an error, and `stdout` and `stderr` are empty."""

    text: str
    """What it printed, and then the value of its last expression."""
    results: list[dict[str, str]]
    """Each thing that it showed, by MIME type, such as `text/html`, or `image/png` in base64."""
    error: messages.CellError | None

    @classmethod
    def answered(cls, cell: messages.Cell) -> "Cell":
        result = msgspec.structs.asdict(Result.of(cell.outcome, cut=(cell.truncated, False)))
        return cls(**result, text=cell.text, results=cell.results, error=cell.error)


def named_in(real: str, folders: Sequence[str]) -> str | None:
    """As an intent names a path of the workspace, which comes first, or of an added folder. None for any other."""
    holder = next((folder for folder in folders if f"{real}/".startswith(os.path.join(folder, ""))), None)
    return None if holder is None else os.path.relpath(real, holder) if holder == folders[0] else real


def denial_of(message: messages.Denial) -> Denial:
    told = msgspec.structs.asdict(message)
    told["intent"] = Intent.of(message.intent) if message.intent else None
    told["instead"] = Intent.of(message.instead) if message.instead else None
    return Denial(**told)
