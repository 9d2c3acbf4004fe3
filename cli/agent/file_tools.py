"""Answers an agent's hooks. Its file tools work without them, but for web pages and /tmp."""

import contextlib
import os
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from intentcage.adapters import wording
from intentcage.adapters.runner import Runner
from intentcage.client import Command, Intent, IntentcageError, Lease, Result, Sandbox
from intentcage.client.values import named_in
from intentcage.protocol.messages import LASTING_HOME

_CONTEXT = (
    "You run in an intentcage sandbox. Each shell command gets the rights that its command line shows it to need. "
    "If something is denied, the result says what to do. A command can ask for more with a first line such as "
    "`# intent: edit paths=notes.txt`. Shell commands have a home of their own, which your other tools do not see. "
    "Start a server as a background task, not with `&`."
)
_CHANGING = frozenset({"Edit", "MultiEdit", "Write", "NotebookEdit"})
_IN_A_PATCH = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+?)\s*$", re.MULTILINE)
# The rest of its home has its settings, and what it has stored for remote MCP servers.
_FOR_TOOLS = re.compile(
    r"/\.(?:claude|codex|agents)/(?:(?:projects|plans|plugins|skills|commands|agents|rules|memories)(?:/.*)?|[\w.]+\.md)",
    re.DOTALL,
)
_MOST_REMEMBERED = 1024


class Event(msgspec.Struct, frozen=True):
    """Claude Code's and Codex's hooks both get these."""

    hook_event_name: str
    cwd: str = "/"
    tool_name: str = ""
    tool_input: dict[str, Any] | str = ""
    tool_use_id: str = ""
    agent_id: str = ""

    def given(self, *keys: str) -> Iterator[str]:
        fields = self.tool_input if isinstance(self.tool_input, dict) else {}
        return (value for key in keys if isinstance(value := fields.get(key), str))


def _real(event: Event, path: str) -> str:
    if "\0" in path + event.cwd:
        raise IntentcageError("a path cannot hold a NUL character")
    return os.path.realpath(os.path.join(event.cwd, re.sub(r"^~(?=/|$)", LASTING_HOME, path.strip())))


class FileTools:
    """Whatever comes from the agent's sandbox counts as the model's wish, so a forged event gains nothing."""

    def __init__(self, runner: Runner, box: Sandbox, agent: Command) -> None:
        self._runner = runner
        self._box = box
        self._agent = agent
        self._lock = threading.Lock()
        self._held: dict[tuple[str, str], list[Lease]] = {}  # by subagent and call
        self._copied: set[str] = set()

    def answer(self, event: Event) -> dict[str, object] | None:
        """Never a yes, so the user's own permission rules decide as they would."""
        call = event.agent_id, event.tool_use_id
        if event.hook_event_name == "SessionStart":
            return {"additionalContext": _CONTEXT}
        if event.hook_event_name == "PreToolUse":
            try:
                self._grant(event, call)
                self._copy_scratch(event, self._runner.box, self._box)
            except IntentcageError as problem:
                self._end(lambda each: each == call)
                reason = wording.not_run(problem, self._runner.secrets).notes
                return {"permissionDecision": "deny", "permissionDecisionReason": reason}
        elif event.hook_event_name.startswith("PostToolUse"):
            self._end(lambda each: each == call)
            if self._files(event)[1]:
                self._copy_scratch(event, self._box, self._runner.box)
            if notes := self._notes(event):
                return {"additionalContext": notes}
        else:  # the turn is over, and a call that the user refused has had no event of its own
            self._end(lambda each: not each[0])
        return None

    def _files(self, event: Event) -> tuple[list[str], bool]:
        """Their real paths, and whether they are to be changed."""
        patches = [text for text in event.given("command") if "*** Begin Patch" in text]
        named = [
            *event.given("file_path", "notebook_path"),
            *(x for text in patches for x in _IN_A_PATCH.findall(text)),
        ]
        return [_real(event, path) for path in named], bool(patches) or event.tool_name in _CHANGING

    def _intents(self, event: Event) -> Iterator[Intent]:
        why = f"for the agent's tool {event.tool_name[:80]}"
        for path in [*self._files(event)[0], *(_real(event, each) for each in event.given("path"))]:
            above = f"{LASTING_HOME}/".startswith(os.path.join(path, "")) or f"{path}/".startswith("/proc/")
            if above or (path.startswith(LASTING_HOME) and not _FOR_TOOLS.fullmatch(path, len(LASTING_HOME))):
                raise IntentcageError("the agent's own settings, login and processes are not for its tools")
        for text in event.given("url") if event.tool_name == "WebFetch" else ():
            with contextlib.suppress(ValueError):
                if re.fullmatch(r"[\w.-]+", (url := urllib.parse.urlsplit(text)).hostname or ""):
                    yield Intent("fetch", hosts=f"{url.hostname}:{url.port}" if url.port else url.hostname, why=why)

    def _copy_scratch(self, event: Event, source: Sandbox, target: Sandbox) -> None:
        """Each sandbox has its own /tmp, and a model expects to find there what it has put there with another tool."""
        for path in self._files(event)[0]:
            if path.startswith("/tmp/") and not named_in(path, [self._box.workspace, *self._box.added]):
                with contextlib.suppress(OSError):
                    self._copy(path, source, target)

    def _copy(self, path: str, source: Sandbox, target: Sandbox) -> None:
        try:
            data = source.files.read(path)
        except FileNotFoundError:
            if path in self._copied:
                target.files.remove(path, intents=[])
            return
        if len(self._copied) < _MOST_REMEMBERED:
            self._copied.add(path)
        with contextlib.suppress(FileNotFoundError):
            if target.files.read(path) == data:  # a new time of change would look like another's edit
                return
        target.files.write(path, data, intents=[])

    def _grant(self, event: Event, call: tuple[str, str]) -> None:
        for intent in list(self._intents(event)):
            lease = self._box.declare(intent, self._agent)
            with self._lock:
                self._held.setdefault(call, []).append(lease)
            with contextlib.suppress(IntentcageError):  # the agent may now ask its user, who may take a while
                lease.renew(next(x.max_ttl for x in self._runner.cage.rules().intents if x.name == intent.name) - 5)

    def _end(self, chosen: Callable[[tuple[str, str]], bool]) -> None:
        with self._lock:
            leases = [lease for call in list(filter(chosen, self._held)) for lease in self._held.pop(call)]
        for lease in leases:
            lease.revoke()

    def _notes(self, event: Event) -> str:
        """The agent's process is denied much that is no tool's doing, so only the call's own files count."""
        if not (paths := self._files(event)[0]):
            return ""
        denials = [
            denial
            for denial in self._agent.take_denials()
            if any(denial.target.startswith(path) or path.startswith(f"{denial.target}/") for path in paths)
        ]
        result = Result(1, b"", b"", False, False, None, False, None, denials, 0, [])
        return self._runner.notes(result, wording.not_possible)
