"""Reads single values of a rules file. Each function raises ValueError with the cause."""

import grp
import os
import pwd
import re
import urllib.parse
from collections.abc import Callable, Collection

from intentcage.policy import hosts, patterns
from intentcage.policy.files import spelling
from intentcage.policy.files.document import string
from intentcage.policy.hosts import HostPattern
from intentcage.policy.oversight import CALLER
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import CAPABILITIES


def addresses(text: str) -> HostPattern:
    pattern = hosts.parse(text)
    if pattern.network is None:
        raise ValueError(f"{text!r} must be an address or a range, such as 10.1.0.0/16:443")
    return pattern


def server(text: str) -> tuple[str, int]:
    pattern = addresses(text)
    assert pattern.network is not None
    return str(pattern.network.network_address), 53 if pattern.ports == hosts.WEB_PORTS else pattern.ports[0][0]


def proxy_url(value: object) -> str:
    """No message quotes the URL, which may hold a password."""
    text = string(value).strip()
    try:
        parts = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        host = (parts.hostname or "").removesuffix(".")
        # With an @ after the host, a password holds a character that should have been percent-encoded.
        whole = parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        sound = whole and parts.scheme in ("http", "https") and bool(hosts.as_address(host) or hosts.is_name(host))
    except ValueError:
        sound = False
    if len(text) > 8192 or not text.isprintable() or not sound:
        socks = ", since SOCKS is not supported" if text.lower().startswith("socks") else ""
        raise ValueError(f"must be the URL of an HTTP or HTTPS proxy, such as http://proxy.example.com:3128{socks}")
    return parts.geturl()


def webhook_url(value: object) -> str:
    """No message quotes the URL, which is often a secret."""
    text = string(value).strip()
    try:
        parts = urllib.parse.urlsplit(text)
        host = parts.hostname or ""
        address = hosts.as_address(host)
        sound = parts.port != 0 and parts.scheme in ("http", "https") and bool(address or hosts.is_name(host))
    except ValueError:
        sound = False
    if not sound or not re.fullmatch(r"[!-~]{1,8192}", text) or parts.username is not None:
        raise ValueError("must be a URL in ASCII, with no space and no login, such as https://hooks.example.com/a")
    if parts.scheme == "http" and host != "localhost" and not (address and address.is_loopback):
        raise ValueError("must begin with https://, unless it is on this machine: a request has the user's task in it")
    return text


def argument(text: str) -> str:
    if "\0" in text or len(text) > 8192:
        raise ValueError("each word has at most 8192 characters, and no NUL")
    if re.search(r"\{(?:title|text|markup|id)\}", text) and not re.fullmatch(r"\{\w+\}", text):
        raise ValueError(
            f"in {text[:200]!r}, a placeholder must be a word of its own, or the agent's text could be run"
        )
    return text


def caller_or_user(value: object) -> str:
    return CALLER if value == CALLER else str(user_id(string(value)))


def absolute(value: object) -> str:
    if not string(value).startswith("/") or "\0" in string(value):
        raise ValueError(f"{value!r} must be an absolute path")
    return os.path.normpath(string(value))


def url_path(text: str) -> Pattern:
    if not text.startswith("/") or "?" in text:
        raise ValueError(f"{text!r} must be a path that begins with a slash and has no query")
    return patterns.parse(text)


def word(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,99}", string(value), re.ASCII):
        raise ValueError("must be one word of letters, digits, `-` and `_`")
    return string(value)


def secret_format(value: object) -> str:
    if "{secret}" not in string(value) or not string(value).isprintable():
        raise ValueError("must be one line that holds {secret}")
    return string(value)


def user_id(name: str) -> int:
    try:
        return int(name) if name.isascii() and name.isdigit() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise ValueError(f"there is no user {name!r}. Write a name that `id` knows, or a number.") from None


def group_id(name: str) -> int:
    try:
        return int(name) if name.isascii() and name.isdigit() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {name!r}. Write a name that `getent group` knows, or a number.") from None


def capability(allowed: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        name = text.lower().removeprefix("cap_")
        if name in CAPABILITIES and name not in allowed:
            raise ValueError(f"{text!r} cannot be taken back once used, so only [sandbox] can grant it")
        if name not in allowed:
            raise ValueError(f"{text!r} is not one that leaves the floor whole. Choose from: {', '.join(allowed)}.")
        return name

    return check


def whole_tree(text: str) -> Pattern:
    pattern = spelling.pattern(text)
    if pattern.start == "workspace" or not pattern.names or any(len(name) != 1 for name in pattern.names):
        raise ValueError(f"{text!r} must be one file or folder outside the workspace, such as /opt/toolchain/**")
    return pattern
