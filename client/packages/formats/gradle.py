"""Gradle's init scripts. They are programs, so one goes inside only if each login in it is of a form that is known."""

import re

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.sieve import PLACEHOLDER, Sieve, looks_random
from intentcage.client.packages.trees import Reference, Tree
from intentcage.protocol.logins import without_url_logins
from intentcage.protocol.redaction import redacted

_TEXT = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_IS = r"\s*[=(]?\s*"
_ASSIGNED = rf"(?i)\b(?:set)?(url|name|username|password){_IS}(?:uri\s*\(\s*)?({_TEXT})|\b(maven)\s*\(\s*({_TEXT})"
_LITERAL_LOGIN = rf"(?i)(\b(?:set)?(?:username|password){_IS}){_TEXT}"
_ASKED = (
    rf"""(?:System\.|providers\.|project\.|settings\.)?"""
    rf"""(?:getenv|environmentVariable|findProperty|property|getProperty|gradleProperty)\(\s*{_TEXT}\s*\)"""
    r"(?:\.get\(\)|\.orNull|\s+as\s+String\??)?"
)
# Each of these speaks of a login and holds none. It must end its statement.
_KNOWN = (
    rf"(?im)\b(?:set)?(?:username|password){_IS}(?:[\"']{PLACEHOLDER}[\"']|{_ASKED})\s*\)?[ \t]*(?=$|[;}}])"
    r"|\bcredentials\s*(?:\{|\(\s*PasswordCredentials(?:::class(?:\.java)?)?\s*\))"
    r"|\bauthentication\s*\{|\bBasicAuthentication\b"
)
_OF_A_LOGIN = r"(?i)pass|pwd|token|secret|credential|key|auth|bearer|login"
_LEFT_OUT = (
    'System.err.println("intentcage: an init script of yours is left out, since it may hold a login. '
    'Put the login in gradle.properties, and use credentials(PasswordCredentials).")'
)


def _uncommented(text: str) -> str:
    return re.sub(rf"({_TEXT})|//.*|/\*(?s:.*?)(?:\*/|\Z)", lambda match: match[1] or "", text)


class Script(Format):
    def read(self, text: str) -> Tree:
        """Its repositories, each by its name if it has one."""
        repositories = {}
        for number, block in enumerate(re.split(r"\b(?=(?:maven|ivy)\s*[({])", _uncommented(text))):
            found: dict[str, str] = {}
            for key, value, _, url in re.findall(_ASSIGNED, block):
                found.setdefault(key.lower() or "url", (value or url)[1:-1])
            for key, asked in re.findall(rf"(?i)\b(?:set)?(username|password){_IS}({_ASKED})", block):
                name = re.findall(_TEXT, asked)[0][1:-1]
                found[key.lower()] = Reference(f"${name}" if "env" in asked.partition("(")[0] else f"{{{name}}}")
            if found.get("url", "").startswith("http"):
                repositories[found.pop("name", f"{number}-{found['url']}")] = found
        return {"repositories": repositories}

    def inside(self, texts: list[str], sieve: Sieve) -> str:
        text = re.sub(_TEXT, lambda match: without_url_logins(match[0]), _uncommented("\n".join(texts)))
        text = re.sub(_LITERAL_LOGIN, rf'\1"{PLACEHOLDER}"', text)
        rest = re.sub(r"""["']https?://[^\s"']*["']""", "", re.sub(_KNOWN, "", text))
        may_hold_login = re.search(_OF_A_LOGIN, rest) or looks_random(text) or redacted(rest) != rest
        if may_hold_login or sieve.knows(text):
            return _LEFT_OUT
        # The variable is absent inside, and Gradle asks no repository whose password is null.
        return re.sub(rf"(?i)(\b(?:set)?(?:username|password){_IS}){_ASKED}", rf'\1"{PLACEHOLDER}"', text)
