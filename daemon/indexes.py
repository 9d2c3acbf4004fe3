"""The caller's package indexes: what `{indexes}` may reach, the tokens for the relay, and the settings for inside."""

import base64
import contextlib
import re
import urllib.parse

from intentcage.policy import hosts
from intentcage.policy.hosts import HostPattern
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Index
from intentcage.relay.orders import Secret

_PYPI = "pypi.org"
_PYPI_FILES = "files.pythonhosted.org"
_NPM = "registry.npmjs.org"


def _pattern(parts: urllib.parse.SplitResult) -> HostPattern:
    host = parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    address = hosts.as_address(host)
    if host == hosts.LOCALHOST or (address and address.is_loopback):
        return HostPattern(hosts.LOCALHOST, None, ((port, port),))
    if "*" in host or parts.scheme not in ("http", "https") or parts.username is not None:
        raise ValueError
    return hosts.parse(hosts.join(host, port))


def hidden(authorization: bytes) -> tuple[bytes, ...]:
    """What of a header's value must not come back in a response."""
    scheme, _, token = authorization.partition(b" ")
    found = [token]
    if scheme == b"Basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(token).partition(b":")
            found.append(password or user)
    return tuple(each for each in found if len(each) >= 8)  # a shorter one would turn up in packages by chance


class Indexes:
    def __init__(self, given: list[Index]) -> None:
        self.secrets: list[Secret] = []
        self.env: dict[str, str] = {"PIP_CONFIG_FILE": "/dev/null", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        npmrc = ["audit=false", "fund=false", "update-notifier=false"]  # an audit is an upload
        patterns = []
        urls = {"pip": list[str](), "pip-extra": [], "npm": []}
        for index in given:
            try:
                parts = urllib.parse.urlsplit(index.url)
                if not re.fullmatch(r"[!-~]{1,2048}", index.url) or not re.fullmatch(
                    r"[ -~]{0,16384}", index.authorization or ""
                ):
                    raise ValueError
                if not re.fullmatch(r"pip|pip-extra|npm|@[\w.-]+", index.tool):
                    raise ValueError
                patterns.append(pattern := _pattern(parts))
            except ValueError:
                raise IntentcageError(
                    f"an index for {index.tool[:40]!r} is not an http or https URL of one host"
                ) from None
            value = (index.authorization or "").encode()
            prefix = parts.path.encode()
            self.secrets.append(Secret(pattern, b"Authorization", value, hidden(value), parts.scheme == "http", prefix))
            urls.setdefault(index.tool, []).append(index.url)
            if index.tool.startswith("pip") and parts.scheme == "http":
                self.env["PIP_TRUSTED_HOST"] = f"{self.env.get('PIP_TRUSTED_HOST', '')} {parts.netloc}".strip()
            elif not index.tool.startswith("pip"):
                npmrc.append(f"{index.tool + ':' if index.tool != 'npm' else ''}registry={index.url}")
        for tool, name in (("pip", "PIP_INDEX_URL"), ("pip-extra", "PIP_EXTRA_INDEX_URL")):
            if urls[tool]:
                self.env[name] = " ".join(urls[tool])
        self.configured = tuple(dict.fromkeys(patterns))
        defaults = ([] if urls["pip"] else [_PYPI]) + ([] if urls["npm"] else [_NPM])
        if _PYPI in (*defaults, *(pattern.name for pattern in patterns)):
            defaults.append(_PYPI_FILES)
        self.patterns = (*self.configured, *(hosts.parse(f"{name}:443") for name in defaults))
        self.home_contents = [(b".npmrc", "".join(line + "\n" for line in npmrc).encode())]
