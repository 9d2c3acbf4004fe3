"""The operator's settings for the network: proxies, trusted authorities, and the secrets that rules name."""

import contextlib
import re
from collections.abc import Mapping

from intentcage.policy.files.values import proxy_url
from intentcage.policy.network import Credential, Level
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.relay.orders import Secret

LARGEST_SECRET = 16384

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_LARGEST_BUNDLE = 4 * 2**20


def certificates(text: str) -> str:
    """Only the certificates: such a file may hold a key too, and these are shown to commands."""
    return "".join(
        each + "\n"
        for each in re.findall(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----", text)
    )


def _read(path: str, limit: int) -> str:
    with open(path, encoding="latin-1") as file:
        return file.read(limit + 1)


class NetworkSettings:
    def __init__(self, rules: Rules, environ: Mapping[str, str]) -> None:
        network = rules.network
        self.proxies = self._proxies(network.proxy, environ)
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
        self.files = [credential.file for credential in named if credential.file]
        opening = (
            rule.reach.requests or rule.reach.credentials or rule.uses_indexes or rule.remotes
            for rule in rules.intents.values()
        )
        self.opens_tls = network.level is not Level.NONE and any(opening)

    @staticmethod
    def _proxies(named: str | None, environ: Mapping[str, str]) -> dict[str, str]:
        def setting(name: str) -> str:
            return environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY", "")

        proxies = {"no": setting("no")}
        for scheme in ("http", "https"):
            with contextlib.suppress(ValueError):  # a SOCKS proxy in the environment is not for us
                proxies[scheme] = named or proxy_url(setting(scheme))
        return proxies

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
        return Secret(credential.host, credential.header.encode(), value, (text.encode(),), credential.plain_http)
