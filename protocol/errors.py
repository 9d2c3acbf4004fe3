"""The errors of the interface, as exceptions on both sides of the socket."""

from collections.abc import Iterator
from typing import Any

INTERFACE = "io.intentcage"


class IntentcageError(Exception):
    """intentcage could not do what was asked. The message says why."""

    error = f"{INTERFACE}.Failed"
    code: str | None = None  # tells one kind of `Failed` from another

    def reply(self) -> dict[str, Any]:
        return {"error": self.error, "parameters": {"message": str(self)} | ({"code": self.code} if self.code else {})}


class BadFolder(IntentcageError):
    """The command cannot enter the folder that it is to start in."""

    code = "bad_folder"


class ShellMoved(IntentcageError):
    """The same for a shell's own folder. The shell is back in the workspace."""

    code = "shell_moved"


class BadMessage(IntentcageError):
    error = f"{INTERFACE}.BadMessage"


class LeaseEnded(IntentcageError):
    """The lease is over, and cannot be renewed."""

    error = f"{INTERFACE}.LeaseEnded"


class StillRunning(IntentcageError, TimeoutError):
    """The command did not end within the time that the caller would wait. It runs on."""

    error = f"{INTERFACE}.StillRunning"


class IntentRefused(IntentcageError):
    """The rules do not grant an intent. `rule` names the rule, or is "none" if there is no rule for it."""

    error = f"{INTERFACE}.IntentRefused"

    def __init__(self, intent: str, rule: str, message: str) -> None:
        super().__init__(intent, rule, message)
        self.intent = intent
        self.rule = rule
        self.message = message

    def __str__(self) -> str:
        return self.message

    def reply(self) -> dict[str, Any]:
        return {"error": self.error, "parameters": {"intent": self.intent, "rule": self.rule, "message": self.message}}


class ServiceError(IntentcageError):
    """One of the errors that varlink itself defines."""

    def __init__(self, name: str, message: str, **parameters: str) -> None:
        super().__init__(message)
        self._name = name
        self._parameters = parameters

    def reply(self) -> dict[str, Any]:
        return {"error": f"org.varlink.service.{self._name}", "parameters": {**self._parameters, "message": str(self)}}


def raise_if_error(reply: dict[str, Any]) -> None:
    if name := reply.get("error"):
        parameters = reply.get("parameters") or {}
        if name == IntentRefused.error:
            raise IntentRefused(parameters["intent"], parameters["rule"], parameters["message"])
        kinds = BadMessage, LeaseEnded, StillRunning, BadFolder, ShellMoved
        told = name, parameters.get("code")
        kind = next((kind for kind in kinds if (kind.error, kind.code) == told), IntentcageError)
        raise kind(parameters.get("message", name))


def causes(problem: BaseException | None) -> Iterator[BaseException]:
    """It, and each that it was raised for, also with `from None`."""
    while problem:
        yield problem
        problem = problem.__cause__ or problem.__context__
