"""The operator's settings for the network: proxies, trusted authorities, and the secrets that rules name."""

import base64
import contextlib
import ipaddress
import re
import urllib.parse
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from intentcage.daemon.host import host
from intentcage.policy import hosts
from intentcage.policy.files.values import proxy_url
from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import Credential, Level
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.relay.orders import Proxies, Proxy, Secret, UnusableProxy

LARGEST_SECRET = 16384

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_LARGEST_BUNDLE = 4 * 2**20
_MOST_DIRECT = 4096
_MOST_HIDDEN = 8
_ALL_PORTS = hosts.parse("*:*").ports


def certificates(text: str) -> str:
    """Only the certificates: such a file may hold a key too, and these are shown to commands."""
    return "".join(
        each + "\n"
        for each in re.findall(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----", text)
    )


def _read(path: str, limit: int) -> str:
    with open(path, encoding="latin-1") as file:
        return file.read(limit + 1)


def _variable(environ: Mapping[str, str], *names: str) -> tuple[str, str]:
    """The name and the value of the first that is set, in lower case or else in upper case."""
    found = ((each, environ.get(each, "").strip()) for name in names for each in (name, name.upper()))
    return next((pair for pair in found if pair[1]), ("", ""))


def _proxy(source: str, url: str) -> Proxy | UnusableProxy | None:
    if not url:
        return None
    try:
        parts = urllib.parse.urlsplit(proxy_url(url))
    except ValueError as problem:
        return UnusableProxy(f"{source} in the daemon's environment {problem}")
    tls = parts.scheme == "https"
    login = b"" if parts.username is None else urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return Proxy(
        (parts.hostname or "").removesuffix("."), parts.port or (443 if tls else 80), tls, base64.b64encode(login)
    )


def _direct(entry: str) -> list[HostPattern]:
    """What one entry of no_proxy names. Other programs have forms of their own, which name nothing here."""
    with contextlib.suppress(ValueError):
        return [HostPattern("", ipaddress.ip_network(entry, strict=False), _ALL_PORTS)]
    try:
        pattern = hosts.parse(entry.removeprefix("."))
    except ValueError:
        return []
    ports = _ALL_PORTS if pattern.ports == hosts.WEB_PORTS else pattern.ports
    if pattern.network or pattern.name.startswith("*"):
        return [HostPattern(pattern.name, pattern.network, ports)]
    return [HostPattern(name, None, ports) for name in (pattern.name, f"*.{pattern.name}")]


def proxies(named: str | None, environ: Mapping[str, str]) -> Proxies:
    """`named` is the rules' own. A bad variable stops only what would use it, so that other work goes on."""
    http, https = (
        _proxy("proxy", named) if named else _proxy(*_variable(environ, name, "all_proxy"))
        for name in ("http_proxy", "https_proxy")
    )
    source, text = _variable(environ, "no_proxy")
    entries = text.replace(",", " ").split()
    if len(entries) > _MOST_DIRECT:
        unusable = UnusableProxy(f"{source} in the daemon's environment has more than {_MOST_DIRECT} entries")
        return Proxies(http and unusable, https and unusable, ())
    return Proxies(http, https, tuple(pattern for entry in entries for pattern in _direct(entry)))


class NetworkSettings:
    def __init__(self, rules: Rules, environ: Mapping[str, str]) -> None:
        network = rules.network
        self.proxies = proxies(network.proxy, environ)
        self.extra_authorities = "".join(map(self._authority, network.authorities))
        self.authorities = self.extra_authorities
        for path in (environ.get("SSL_CERT_FILE", ""), *_SYSTEM_BUNDLES):
            with contextlib.suppress(OSError):
                self.authorities += (found := certificates(_read(path, _LARGEST_BUNDLE)))
                if path not in _SYSTEM_BUNDLES:
                    self.extra_authorities += found
                break
        named = {credential for rule in rules.intents.values() for credential in rule.reach.credentials}
        self.secrets = {credential: self._secret(credential, environ) for credential in named}
        self._unread: set[Credential] = set()
        self.authority_files = [path for path in (*network.authorities, environ.get("SSL_CERT_FILE")) if path]
        self.files = [credential.file for credential in named if credential.file]
        opening = (
            rule.reach.requests
            or rule.reach.credentials
            or rule.uses_indexes
            or rule.remotes
            or rule.host_params
            or rule.forge
            for rule in rules.intents.values()
        )
        self.opens_tls = network.level is not Level.NONE and any(opening)

    @staticmethod
    def _authority(path: str) -> str:
        try:
            if found := certificates(_read(path, _LARGEST_BUNDLE)):
                return found
            cause = "it holds no PEM certificate"
        except OSError as problem:
            cause = str(problem.strerror)
        raise IntentcageError(f"cannot use the certificate authority {path}: {cause}")

    @staticmethod
    def _secret(credential: Credential, environ: Mapping[str, str]) -> Secret:
        where = credential.file or f"the variable {credential.variable}"
        try:
            text = (
                _read(credential.file, LARGEST_SECRET)
                if credential.file
                else environ.get(credential.variable or "", "")
            ).strip()
        except OSError as problem:
            raise IntentcageError(
                f"cannot read the credential for {credential.host} from {where}: {problem.strerror}"
            ) from None
        if not re.fullmatch(rf"[ -~]{{1,{LARGEST_SECRET}}}", text):
            raise IntentcageError(f"the credential for {credential.host} must be one line of ASCII in {where}")
        value = credential.format.replace("{secret}", text).encode()
        named = credential.host, credential.header.encode()
        return Secret(*named, value, (text.encode(),), credential.plain_http, is_from_file=bool(credential.file))

    def read_again(self, credentials: Iterable[Credential]) -> list[str]:
        """In a thread of its own. One that is being rewritten, or has gone, keeps its value. Returns each new cause."""
        causes = []
        with contextlib.suppress(OSError), host().reading_settings():
            for credential in (each for each in credentials if each.file):
                before = self.secrets[credential]
                try:
                    secret = self._secret(credential, {})
                except IntentcageError as problem:
                    causes += [] if credential in self._unread else [str(problem)]
                    self._unread.add(credential)
                else:
                    self._unread.discard(credential)
                    hidden = tuple(dict.fromkeys(secret.hidden + before.hidden))  # an earlier one may still be good
                    self.secrets[credential] = replace(secret, hidden=hidden[:_MOST_HIDDEN])
        return causes
