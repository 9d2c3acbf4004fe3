"""What a logged call aimed at, as a Judge takes it."""

import re

from intentcage.policy import hosts
from intentcage.policy.files.examples import PATH_ACCESSES, Endpoint
from intentcage.policy.leases import Cover, Subject
from intentcage.policy.rules import Access
from intentcage.policy.tools.judge import Target
from intentcage.protocol.log.records import Call
from intentcage.protocol.words import unescaped


def allowed(call: Call) -> bool:
    return call.verdict == "allow"


def endpoint_of(syscall: str, target: str) -> Endpoint:
    named, method, path, *_ = *target.split(" ", 2), "", ""
    host, _, port = named.rpartition(":")
    if syscall == "dns" or not re.fullmatch(r"[0-9]{1,5}", port):
        return Endpoint(target, None)
    if syscall == "http":
        return Endpoint(host.strip("[]"), int(port), method, path)
    return Endpoint(host.strip("[]"), int(port))


def target_of(call: Call) -> Target:
    if Access(call.access) in PATH_ACCESSES or call.target.startswith("/"):
        return unescaped(call.target)
    return endpoint_of(call.syscall, call.target) if call.access == Access.CONNECT else call.target


def subject_of(call: Call) -> Subject:
    """As far as the record tells. It does not say whether an open made its file."""
    if call.syscall.startswith("mkdir") or call.reason == Cover.PARENT.value:
        return Subject.NEW | Subject.FOLDER
    if call.syscall.startswith("symlink"):
        return Subject.NEW | Subject.LINK
    return Subject.FOLDER if call.syscall == "rmdir" else Subject.FILE


def is_host(end: Endpoint) -> bool:
    """A command can look up any text."""
    return hosts.is_name(end.host) or hosts.as_address(end.host) is not None
