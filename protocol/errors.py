"""The errors of the interface, as exceptions on both sides of the socket."""

from typing import Any

INTERFACE = "io.intentcage"


class IntentcageError(Exception):
    """intentcage could not do what was asked. The message says why."""

    error = f"{INTERFACE}.Failed"

    def reply(self) -> dict[str, Any]:
        return {"error": self.error, "parameters": {"message": str(self)}}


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
        kind = next((kind for kind in (BadMessage, LeaseEnded, StillRunning) if kind.error == name), IntentcageError)
        raise kind(parameters.get("message", name))
