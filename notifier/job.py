"""Tells one webhook or program of a request for approval, or of a checkpoint. It runs as a job."""

import base64
import contextlib
import encodings.idna  # noqa: F401  (the job's user may be unable to read it)
import hmac
import html
import http.client
import json
import os
import pwd
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from typing import NamedTuple, NoReturn

import msgspec

from intentcage.protocol.log.records import Checkpoint
from intentcage.protocol.notices import Delivery, Failure, unpack
from intentcage.protocol.people import user_name
from intentcage.protocol.request_words import describe
from intentcage.protocol.words import printable

SECONDS = 10

_SLACK_TEXT = 2900  # a block has at most 3,000 characters
_SLACK_BLOCKS = 20
_LONGEST_ARGUMENT = 16_000


class _Notice(NamedTuple):
    """`title` and `how` have no word of the agent's."""

    id: str
    title: str
    text: str
    how: str
    fields: dict[str, object]


def _notice(delivery: Delivery) -> _Notice:
    it = delivery.subject
    fields = msgspec.to_builtins(it)
    if isinstance(it, Checkpoint):
        whole = {"type": "checkpoint", "checkpoint": fields}
        return _Notice(it.head, "intentcage: a checkpoint of the log", json.dumps(whole), "", whole)
    title = printable(f"intentcage: a sandbox of {user_name(it.uid)} asks for {it.intent.name}")
    others = "deny or placeholders" if it.instead else "deny"
    how = f"intentcage approvals allow {it.id}, or {others}, within {it.seconds:.0f}s. Who may: {it.approvers}."
    why = fields["intent"].pop("why", None)
    whole = {"type": "approval.asked", "title": title, "text": describe(it), "how": how}
    return _Notice(it.id, title, describe(it), how, whole | {"request": fields, "agent_says_unchecked": why})


def _for_slack(notice: _Notice) -> dict[str, object]:
    """In plain_text, Slack makes no link and no mention."""
    pieces = [notice.text[start : start + _SLACK_TEXT] for start in range(0, len(notice.text), _SLACK_TEXT)]
    if len(pieces) > _SLACK_BLOCKS:
        pieces[_SLACK_BLOCKS:] = ["There is more. See all its rights with: intentcage approvals"]
    texts = filter(None, (notice.title, *pieces, notice.how))
    blocks = [{"type": "section", "text": {"type": "plain_text", "text": each, "emoji": False}} for each in texts]
    return {"text": html.escape(notice.title, False), "blocks": blocks, "unfurl_links": False, "unfurl_media": False}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        return None


def _post(delivery: Delivery, url: str, notice: _Notice) -> Failure:
    """Signed as Standard Webhooks has it."""
    body = json.dumps(_for_slack(notice) if delivery.slack else notice.fields).encode()
    now = str(int(time.time()))
    headers = {"content-type": "application/json", "user-agent": "intentcage"}
    headers |= {"webhook-id": delivery.id, "webhook-timestamp": now}
    if digests := [hmac.digest(key, f"{delivery.id}.{now}.".encode() + body, "sha256") for key in delivery.keys]:
        headers["webhook-signature"] = " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)
    os.environ.update(delivery.environ)
    proxies = urllib.request.ProxyHandler(None if url.lower().startswith("https") else {})
    try:
        urllib.request.build_opener(proxies, _NoRedirects).open(urllib.request.Request(url, body, headers)).close()
    except urllib.error.HTTPError as refusal:
        return Failure(f"it answered with the status {refusal.code}", refusal.code >= 500 or refusal.code in (408, 429))
    except (OSError, http.client.HTTPException) as problem:
        return Failure(f"it cannot be reached: {getattr(problem, 'reason', problem)}", may_pass=True)
    return Failure()


def _environment() -> dict[str, str]:
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    with contextlib.suppress(KeyError):
        env["HOME"] = pwd.getpwuid(os.geteuid()).pw_dir
    if os.path.isdir(runtime := f"/run/user/{os.geteuid()}"):
        env |= {"XDG_RUNTIME_DIR": runtime, "DBUS_SESSION_BUS_ADDRESS": f"unix:path={runtime}/bus"}
    return env


def _run(program: tuple[str, ...], notice: _Notice) -> Failure:
    text = f"{notice.text[:_LONGEST_ARGUMENT]}\n{notice.how}".strip()
    markup = html.escape(text, False).replace("\\", "&#92;")  # notify-send would turn \074 into a `<`
    words = {"{id}": notice.id, "{title}": notice.title, "{text}": text, "{markup}": markup}
    try:
        with subprocess.Popen(
            [words.get(word, word) for word in program],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
            env=_environment(),
            start_new_session=True,
        ) as process:
            try:
                said = process.communicate(json.dumps(notice.fields).encode() + b"\n")[1]
            except TimeoutError:
                os.killpg(process.pid, signal.SIGKILL)
                raise
    except OSError as problem:
        return Failure(f"{program[0]}, run as {user_name(os.geteuid())}: {problem.strerror or problem}")
    last_words = printable(said.decode(errors="replace").strip()[-300:])
    return Failure(
        f"{program[0]} ended with the status {process.returncode}: {last_words}" if process.returncode else ""
    )


def _too_slow(*_: object) -> NoReturn:
    raise TimeoutError(f"it took more than {SECONDS} seconds")


def deliver(delivery: Delivery) -> Failure:
    signal.signal(signal.SIGALRM, _too_slow)
    signal.alarm(SECONDS)
    try:
        notice = _notice(delivery)
        return _post(delivery, delivery.url, notice) if delivery.url else _run(delivery.program, notice)
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    os.write(1, msgspec.json.encode(deliver(unpack(sys.stdin.buffer.read(), tuple(sys.argv[1:])))))
