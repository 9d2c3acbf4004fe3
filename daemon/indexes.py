"""The caller's package indexes: what `{indexes}` may reach, the tokens for the relay, and the settings for inside."""

import base64
import contextlib
import re
import urllib.parse

from intentcage.daemon.files.findings import HomeFile
from intentcage.policy import hosts
from intentcage.policy.hosts import HostPattern
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Index
from intentcage.relay.orders import Secret

# For each tool that the caller has named no index for. `pypi` with no URL asks for pip's as well.
_PUBLIC = {
    "pip": ("pypi.org", "files.pythonhosted.org"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "cargo": ("index.crates.io", "static.crates.io"),
    "go": ("proxy.golang.org", "sum.golang.org", "storage.googleapis.com"),
    "maven": ("repo.maven.apache.org", "repo1.maven.org"),
}
_TOOLS = re.compile(r"pip|pip-extra|npm|@[\w.-]+|cargo|go|maven|other")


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
        self.env: dict[str, str] = {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        npmrc = ["audit=false", "fund=false", "update-notifier=false"]  # an audit is an upload
        npmrc += ["fetch-retry-mintimeout=500", "fetch-retry-maxtimeout=2000"]  # or a denial is retried for 70 s
        patterns = []
        urls = {"pip": list[str](), "pip-extra": [], "npm": []}
        for index in (each for each in given if each != Index("pypi", "")):
            try:
                parts = urllib.parse.urlsplit(index.url)
                if not re.fullmatch(r"[!-~]{1,2048}", index.url) or not re.fullmatch(
                    r"[ -~]{0,16384}", index.authorization or ""
                ):
                    raise ValueError
                if not _TOOLS.fullmatch(index.tool):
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
            elif index.tool.startswith(("npm", "@")):
                npmrc.append(f"{index.tool + ':' if index.tool != 'npm' else ''}registry={index.url}")
        for tool, name in (("pip", "PIP_INDEX_URL"), ("pip-extra", "PIP_EXTRA_INDEX_URL")):
            if urls[tool]:
                self.env[name] = " ".join(urls[tool])
        named = {pattern.name for pattern in patterns} | ({_PUBLIC["pip"][0]} if Index("pypi", "") in given else set())
        public = [name for tool, names in _PUBLIC.items() if not urls.get(tool) or names[0] in named for name in names]
        self.patterns = tuple(dict.fromkeys((*patterns, *(hosts.parse(f"{name}:443") for name in public))))
        self.home_contents = [HomeFile(b".npmrc", "".join(line + "\n" for line in npmrc).encode())]
