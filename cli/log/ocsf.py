"""A record as an event of the Open Cybersecurity Schema Framework. `unmapped` has the record itself."""

import functools
import os
import shlex
from importlib import metadata
from typing import Any, NamedTuple

from intentcage.policy import hosts
from intentcage.policy.tools.calls import endpoint_of
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import Tone
from intentcage.protocol.people import user_name

VERSION = "1.5.0"

Fields = dict[str, Any]

_BASE, _FILE, _KERNEL, _PROCESS, _FINDING, _ACCESS, _NETWORK, _HTTP, _DNS = (
    0,
    1001,
    1003,
    1007,
    2004,
    3005,
    4001,
    4002,
    4003,
)
_OTHER = 99
_ACTS: dict[r.Act | None, int] = {
    r.Act.MADE: 1,
    None: 3,
    r.Act.CHANGED: 3,
    r.Act.REMOVED: 4,
    r.Act.MOVED: 5,
    r.Act.METADATA: 6,
    r.Act.OPENED: 14,
}
_METHODS = "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"
_SEVERITIES = {Tone.NOTICE: 2, Tone.BAD: 3}


class _Mapped(NamedTuple):
    class_uid: int
    activity_id: int
    fields: Fields


@functools.cache
def _product() -> Fields:
    return {"name": "intentcage", "vendor_name": "intentcage", "version": metadata.version("intentcage")}


def _file(path: str) -> Fields:
    return {"path": path, "name": os.path.basename(path) or path, "type_id": 0}


def _endpoint(syscall: str, target: str) -> Fields:
    """The schema's `hostname` takes only some names, and a command can look up any text."""
    if target.startswith("/"):
        return {"name": target}
    end = endpoint_of(syscall, target)
    address = hosts.as_address(end.host)
    place = {"ip": str(address)} if address else {"name": end.host, "domain": end.host}
    return place | ({"port": end.port} if end.port and end.port < 1 << 16 else {})


def _connection(call: r.Call) -> _Mapped:
    place = {"dst_endpoint": _endpoint(call.syscall, call.target)}
    if call.syscall == "dns" and hosts.is_name(call.target):
        return _Mapped(_DNS, 1, {"query": {"hostname": call.target}, "dst_endpoint": {"name": "the sandbox's relay"}})
    if call.syscall == "http" and (end := endpoint_of("http", call.target)).method in _METHODS:
        request = {
            "http_method": end.method,
            "url": dict(zip(("path", "query_string"), end.path.split("?", 1), strict=False)),
        }
        return _Mapped(_HTTP, _METHODS.index(end.method) + 1, place | {"http_request": request})
    return _Mapped(_NETWORK, 1 if call.verdict == "allow" else 5, place)


def _call(call: r.Call) -> _Mapped:
    if call.access == "connect":
        return _connection(call)
    if call.access == "exec":
        return _Mapped(_PROCESS, 1, {"process": {"pid": call.pid, "file": _file(call.target)}})
    if call.access not in ("read", "write"):
        return _Mapped(_KERNEL, 4, {"kernel": {"name": call.target, "type_id": 2, "system_call": call.syscall}})
    if call.moved_from:
        return _Mapped(_FILE, 5, {"file": _file(call.moved_from), "file_result": _file(call.target)})
    return _Mapped(_FILE, 2 if call.access == "read" else _ACTS.get(call.effect, _OTHER), {"file": _file(call.target)})


def _mapped(entry: LoggedRecord, user: Fields) -> _Mapped:
    command = f"{entry.sandbox}/{entry.text('command')}"
    match it := entry.record:
        case r.Call():
            return _call(it)
        case r.ConnectionEnded():
            traffic = {"bytes_out": it.sent, "bytes_in": it.received, "bytes": it.sent + it.received}
            place = _endpoint("connect", it.target)
            return _Mapped(
                _NETWORK, 2, {"dst_endpoint": place, "traffic": traffic, "duration": round(it.seconds * 1000)}
            )
        case r.CommandStarted():
            process = {"uid": command, "pid": it.pid, "cmd_line": shlex.join(it.argv), "working_directory": it.cwd}
            return _Mapped(_PROCESS, 1, {"process": process})
        case r.CommandEnded():
            return _Mapped(_PROCESS, 2, {"process": {"uid": command}, "exit_code": it.exit_code})
        case r.IntentGranted():
            rights = [f"{access} {each}" for access, some in it.rights.items() for each in some]
            return _Mapped(_ACCESS, 1, {"user": user, "privileges": [it.intent, *rights], "status_id": 1})
        case r.IntentRefused():
            return _Mapped(_ACCESS, 1, {"user": user, "privileges": [it.intent], "status_id": 2})
        case r.LeaseEnded():
            return _Mapped(_ACCESS, 2, {"user": user, "privileges": [it.intent], "status_id": 1})
        case r.Alert():
            finding = {"uid": f"{entry.sandbox}/{entry.seq}", "title": it.rule, "desc": it.reason}
            return _Mapped(_FINDING, 1, {"finding_info": finding, "is_alert": True})
    return _Mapped(_BASE, _OTHER, {})


def _verdict(entry: LoggedRecord) -> Fields:
    if not isinstance(it := entry.record, r.Call | r.IntentGranted | r.IntentRefused):
        return {}
    outcome = 1 if isinstance(it, r.IntentGranted) or entry.text("verdict") == "allow" else 2  # allowed, or denied
    found = {"action_id": outcome, "disposition_id": outcome, "policy": {"name": it.rule}}
    return found | ({"status_detail": reason} if (reason := entry.text("reason")) else {})


def event(entry: LoggedRecord) -> Fields:
    user = {"uid": str(entry.uid), "name": user_name(entry.uid).removeprefix("user ")}
    class_uid, activity_id, fields = _mapped(entry, user)
    tone, verb, text = entry.words()
    name = entry.text("event")
    actor: Fields = {"user": user} | ({"session": {"uid": session}} if (session := entry.text("session")) else {})
    if isinstance(entry.record, r.Call | r.ConnectionEnded):
        actor["process"] = {"pid": entry.record.pid, "uid": f"{entry.sandbox}/{entry.record.command}"}
    about: Fields = {"version": VERSION, "product": _product(), "profiles": ["host", "security_control"]}
    about |= {"event_code": name, "sequence": entry.seq} | ({"uid": hash} if (hash := entry.text("hash")) else {})
    return {
        "class_uid": class_uid,
        "category_uid": class_uid // 1000,
        "activity_id": activity_id,
        **({"activity_name": entry.text("effect") or name} if activity_id == _OTHER else {}),
        "type_uid": class_uid * 100 + activity_id,
        "time": round(entry.time * 1000),
        "severity_id": _SEVERITIES.get(tone, 1),
        "message": f"{verb} {text}",
        "metadata": about,
        "actor": actor,
        "device": {"type_id": _OTHER, "type": "sandbox", "uid": entry.sandbox or "the daemon"},
        **({"count": entry.record.count} if isinstance(entry.record, r.Call) else {}),
        **_verdict(entry),
        **fields,
        "unmapped": entry.fields,
    }
