"""Logins that change while the agent runs: a subscription that is renewed, and a key that a program gives."""

import base64
import contextlib
import datetime
import fcntl
import hashlib
import http.client
import json
import math
import os
import re
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from intentcage.cli.agent import settings
from intentcage.cli.agent.models import Api, Key, Reaching
from intentcage.cli.agent.row import LoginFile
from intentcage.client.errands.keys import lies_in, path_outside
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.model_keys import LARGEST_BODY, Answer, KeyGiven, KeyWanted

_SECONDS = 30
_STALE_SECONDS = 60  # of a folder that serves as a lock. Its holder touches it all the while
_SOON_SECONDS = 600  # agents renew a token five minutes before it ends
_JWT = re.compile(r"(eyJ[\w-]*)\.(eyJ[\w-]*)\.[\w-]+")
_OF_THE_REQUEST = "content-type", "accept", "user-agent", "originator"
_NOT_SECRET = "expires_in", "refresh_token_expires_in", "scope", "token_type"


def _placeholder(token: str) -> str:
    """It differs as the token does. Agents read their plan from a JWT, so that loses only its signature."""
    mark = f"{PLACEHOLDER}-{hashlib.sha256(token.encode(errors='replace')).hexdigest()[:11]}"
    return f"{found[1]}.{found[2]}.{mark}" if (found := _JWT.fullmatch(token)) else mark


@contextlib.contextmanager
def _held(folder: Path, name: str) -> Iterator[None]:
    """As the host's agent takes it: a name that ends in a slash is a folder to make, and any other is for flock."""
    path, deadline = folder / name, time.monotonic() + _STALE_SECONDS + _SECONDS
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(FileExistsError, BlockingIOError):
                if name.endswith("/"):
                    path.mkdir()
                    stack.callback(path.rmdir)
                else:
                    with contextlib.ExitStack() as attempt:
                        fcntl.flock(attempt.enter_context(open(path, "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                        stack.push(attempt.pop_all())
                break
            if time.monotonic() > deadline:
                raise TimeoutError(0, f"another program holds {path}")
            with contextlib.suppress(FileNotFoundError):
                if name.endswith("/") and time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.rmdir()
            time.sleep(0.1)

        def keep_fresh() -> None:
            with contextlib.suppress(OSError):
                while not released.wait(2):
                    os.utime(path)

        stack.callback((released := threading.Event()).set)
        threading.Thread(target=keep_fresh, daemon=True).start()
        yield


class Subscription:
    """The user's own file is the only copy. It is read for each request, since their other agents renew it too."""

    env: Mapping[str, str] = {}

    def __init__(self, folder: Path, fields: LoginFile, reaching: Reaching) -> None:
        self.told = f"your login in {folder / fields.file}"
        self._folder = folder
        self._fields = fields
        self._reaching = reaching
        self._last = self._rejected = ""
        self._names = {"access_token": fields.access, "refresh_token": fields.refresh, "id_token": fields.id}

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The whole file, and the part of it that has the login."""
        whole = settings.read(self._folder / self._fields.file, json.loads)[1]
        part = whole.get(self._fields.at) if self._fields.at else whole
        return whole, part if isinstance(part, dict) else {}

    def _tokens(self, part: Mapping[str, Any]) -> dict[str, str]:
        """By their names in OAuth."""
        return {
            name: part[field] for name, field in self._names.items() if part.get(field) and isinstance(part[field], str)
        }

    def _seconds_left(self, part: Mapping[str, Any]) -> float:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if self._fields.expires:
                return float(part[self._fields.expires]) / 1000 - time.time()
            if found := _JWT.fullmatch(part[self._fields.access]):
                return float(json.loads(base64.urlsafe_b64decode(f"{found[2]}=="))["exp"]) - time.time()
        return 0

    def for_the_agent(self) -> str | None:
        """The text of its own file, or None if the user is not logged in."""
        whole, part = self._read()
        if "access_token" not in (tokens := self._tokens(part)):
            return None
        part = {key: value for key, value in part.items() if key in (*self._fields.kept, self._fields.expires)}
        part |= {self._names[name]: _placeholder(token) for name, token in tokens.items()}
        rest = {key: value for key, value in whole.items() if key in (*self._fields.kept, self._fields.renewed)}
        return json.dumps(rest | ({self._fields.at: part} if self._fields.at else part))

    def apis(self, *urls: str) -> list[Api]:
        """The first is the model's. A subscription opens more than an agent needs, so only these paths get it."""
        reached = [Api(url, self, is_told=not number, is_narrow=True) for number, url in enumerate(urls)]
        return [*reached, Api(self._fields.renewal, _Renewal(self), is_told=False, is_narrow=True)]

    def given(self, wanted: KeyWanted) -> KeyGiven:
        if not (token := self._tokens(self._read()[1]).get("access_token")):
            raise IntentcageError(f"{self.told} has gone. Log in again, outside the sandbox")
        self._last = token
        return KeyGiven({"Authorization": f"Bearer {token}"}, [token])

    def rejected(self) -> None:
        self._rejected = self._last

    def renew(self, body: str, headers: Mapping[str, str]) -> Answer:
        """Sends the agent's own request with the real token, unless another agent has just done so."""
        try:
            is_json = "json" in headers.get("content-type", "")
            asked = dict(json.loads(body) if is_json else urllib.parse.parse_qsl(body))
        except (ValueError, TypeError, RecursionError):
            asked = {}
        if asked.get("grant_type") != "refresh_token":
            raise IntentcageError(f"the agent uses {self.told}. To change that, log in outside the sandbox")
        try:
            with contextlib.ExitStack() as stack:
                for name in self._fields.locks:
                    stack.enter_context(_held(self._folder, name))
                tokens = self._tokens(part := self._read()[1])
                told: dict[str, Any] = {"expires_in": int(self._seconds_left(part)), "token_type": "Bearer"}
                if told["expires_in"] < _SOON_SECONDS or tokens.get("access_token") == self._rejected:
                    asked["refresh_token"] = tokens.get("refresh_token", "")
                    text = json.dumps(asked) if is_json else urllib.parse.urlencode(asked)
                    if isinstance(answer := self._renewed(text, headers, tokens), Answer):
                        return answer
                    tokens |= {name: answer[name] for name in self._names if isinstance(answer.get(name), str)}
                    told = {key: answer[key] for key in _NOT_SECRET if key in answer}
        except (OSError, http.client.HTTPException, ValueError) as problem:
            cause = getattr(problem, "strerror", None) or problem
            return Answer(503, json.dumps({"error": f"intentcage: cannot renew {self.told}: {cause}"}))
        return Answer(200, json.dumps(told | {name: _placeholder(token) for name, token in tokens.items()}))

    def _renewed(self, body: str, headers: Mapping[str, str], before: dict[str, str]) -> Answer | dict[str, Any]:
        """The server's refusal, or else what it gave, which has been saved."""
        path = (self._folder / self._fields.file).resolve()
        # The old token is spent once the server has it. So first see that there is room for the new one.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f"{path.name}.", delete=False) as new:
            try:
                os.posix_fallocate(new.fileno(), 0, path.stat().st_size + LARGEST_BODY)
                status, text = self._post(body, headers)
                if status != http.HTTPStatus.OK:
                    for token in before.values():
                        text = text.replace(token, _placeholder(token))
                    return Answer(status, text)
                if not isinstance(answer := json.loads(text), dict) or not isinstance(answer.get("access_token"), str):
                    raise ValueError("the server's answer has no token")
                with contextlib.ExitStack() as stack:
                    for name in self._fields.write_locks:
                        with contextlib.suppress(OSError):  # to write without it is better than to lose the login
                            stack.enter_context(_held(self._folder, name))
                    whole, part = self._read()
                    if self._tokens(part).get("refresh_token") == before.get("refresh_token"):  # or they logged in anew
                        self._update(whole, part, answer)
                        json.dump(whole, new, indent=2)
                        new.truncate()
                        os.fsync(new.fileno())
                        os.replace(new.name, path)
                return answer
            finally:
                Path(new.name).unlink(missing_ok=True)

    def _update(self, whole: dict[str, Any], part: dict[str, Any], answer: Mapping[str, Any]) -> None:
        fields = self._fields
        part |= {field: answer[name] for name, field in self._names.items() if field and answer.get(name)}
        if fields.expires and isinstance(seconds := answer.get("expires_in"), int | float):
            part[fields.expires] = int((time.time() + seconds) * 1000)
        if fields.renewed:
            whole[fields.renewed] = datetime.datetime.now(datetime.UTC).isoformat().replace("+00:00", "Z")

    def _post(self, body: str, headers: Mapping[str, str]) -> tuple[int, str]:
        """From here and not by the relay, which may end with the agent while the new token is on its way."""
        context = ssl.create_default_context()
        if trusted := self._reaching.trusted():
            context.load_verify_locations(cadata=trusted)
        proxies = {name.lower().removesuffix("_proxy"): value for name, value in sorted(self._reaching.proxies.items())}
        request = urllib.request.Request(
            self._fields.renewal, body.encode(), {name: headers[name] for name in _OF_THE_REQUEST if name in headers}
        )
        is_direct = urllib.request.proxy_bypass_environment(request.host, proxies)  # type: ignore[attr-defined]
        proxy = None if is_direct else proxies.get("https") or proxies.get("all")
        handlers = (
            urllib.request.ProxyHandler({"https": proxy} if proxy else {}),
            urllib.request.HTTPSHandler(context=context),
        )
        try:
            response = urllib.request.build_opener(*handlers).open(request, timeout=_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read(LARGEST_BODY).decode(errors="replace")


class _Renewal:
    told = ""
    env: Mapping[str, str] = {}

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription

    def given(self, wanted: KeyWanted) -> KeyGiven:
        if wanted.body is None:
            return KeyGiven(needs_request=True)
        return KeyGiven(answer=self._subscription.renew(wanted.body, wanted.headers))

    def rejected(self) -> None:
        """The agent has the server's answer."""


class Helped:
    """A key that a program of the user's prints."""

    def __init__(self, setting: str, argv: list[str], seconds: float, variable: str, headers: list[str]) -> None:
        self.told = f"the key from your {setting}"
        self.env: Mapping[str, str] = {variable: PLACEHOLDER}
        self._setting = setting
        self._argv = argv
        self._seconds = seconds
        self._headers = headers
        self._key, self._until = "", -math.inf
        self._environ: dict[str, str] = {}

    def keep_out_of(self, folders: list[str]) -> None:
        """Before its first use. It runs on the host, so nothing of it may lie where a sandbox writes."""
        words = (word for each in self._argv for word in re.split(r"""[\s"'`;|&()<>=]+""", each))
        paths = (
            os.path.join(Path.home(), os.path.expanduser(os.path.expandvars(word))) for word in words if "/" in word
        )
        if any(lies_in(path, folders) for path in paths):
            raise IntentcageError(f"your {self._setting} lies where the agent could change it. Move it.")
        kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NODE_PATH")}
        self._environ = kept | {"PATH": path_outside(os.environ, folders)}

    def given(self, wanted: KeyWanted) -> KeyGiven:
        if time.monotonic() >= self._until:
            try:
                done = subprocess.run(
                    self._argv,
                    cwd=Path.home(),
                    env=self._environ,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=10 * _SECONDS,
                    check=False,
                )
            except (OSError, subprocess.TimeoutExpired) as problem:
                raise IntentcageError(f"cannot get {self.told}: {getattr(problem, 'strerror', 'it hangs')}") from None
            if done.returncode or not (key := done.stdout.decode(errors="replace").strip()):
                raise IntentcageError(f"cannot get {self.told}: it gave none, and the status {done.returncode}")
            self._key, self._until = key, time.monotonic() + self._seconds
        each = [Key("", self._key, header).given(wanted).headers for header in self._headers]
        return KeyGiven({name: value for headers in each for name, value in headers.items()}, [self._key])

    def rejected(self) -> None:
        self._until = -math.inf
