"""The records of a decision log, as far as replaying and learning read them."""

import datetime
import re

import msgspec

from intentcage.policy import hosts
from intentcage.policy.files.examples import PATH_ACCESSES, Endpoint
from intentcage.policy.leases import Cover, Subject
from intentcage.policy.rules import Access
from intentcage.policy.tools.judge import Target


def unescaped(text: str) -> bytes:
    r"""The log writes `\xHH` for a byte that is not UTF-8."""
    raw = text.encode(errors="surrogateescape")
    return re.sub(rb"\\x([0-9a-f]{2})", lambda match: bytes.fromhex(match[1].decode()), raw)


class Past(msgspec.Struct, frozen=True):
    """A record of any event. A field that its event lacks has its default."""

    event: str
    time: datetime.datetime
    seq: int = 0
    sandbox: str | None = None
    uid: int = 0
    name: str | None = None
    workspace: str = ""
    home: str = ""
    trees: list[str] = []
    command: str | None = None
    argv: list[str] = []
    exit_code: int = 0
    floor_calls: int = 0
    intent: str | None = None
    params: dict[str, list[str]] = {}
    rights: dict[str, list[str]] = {}
    labels: list[str] = []
    approval: str | None = None
    lease: str | None = None
    ttl: float = 0
    rule: str = ""
    reason: str = ""
    syscall: str = ""
    access: Access = Access.CALL
    target: str = ""
    verdict: str = ""
    count: int = 1

    @property
    def allowed(self) -> bool:
        return self.verdict == "allow"

    @property
    def aim(self) -> Target:
        """A call's target, as a Judge takes it."""
        if self.access in PATH_ACCESSES or self.target.startswith("/"):
            return unescaped(self.target)
        if self.access is not Access.CONNECT:
            return self.target
        named, method, path, *_ = *self.target.split(" ", 2), "", ""
        host, _, port = named.rpartition(":")
        if self.syscall == "dns" or not re.fullmatch(r"[0-9]{1,5}", port):
            return Endpoint(self.target, None)
        return Endpoint(host.strip("[]"), int(port), *((method, path) if self.syscall == "http" else ()))

    @property
    def subject(self) -> Subject:
        """As far as the record tells. It does not say whether an open made its file."""
        if self.syscall.startswith("mkdir") or self.reason == Cover.PARENT.value:
            return Subject.NEW | Subject.FOLDER
        if self.syscall.startswith("symlink"):
            return Subject.NEW | Subject.LINK
        return Subject.FOLDER if self.syscall == "rmdir" else Subject.FILE


def is_host(end: Endpoint) -> bool:
    """A command can look up any text."""
    return hosts.is_name(end.host) or hosts.as_address(end.host) is not None
