"""Maven, and where the caller's Java keeps the authorities that it trusts."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from intentcage.client.packages.found import Found, basic, text_of
from intentcage.protocol.logins import without_logins, without_url_logins

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_KEPT = ("mirrors", "profiles", "activeProfiles", "pluginGroups", "offline", "interactiveMode")


def _value(element: "Element", path: str, environ: Mapping[str, str]) -> str:
    text = (element.findtext(path) or "").strip().replace("${user.home}", environ.get("HOME", ""))
    return re.sub(r"\$\{env\.(\w+)\}", lambda match: environ.get(match[1], ""), text)


def _logins(top: "Element", environ: Mapping[str, str]) -> dict[str, str]:
    """A password in braces is encrypted, and of no use to the relay."""
    found = {}
    for server in top.iterfind("servers/server"):
        user, password, id = (_value(server, name, environ) for name in ("username", "password", "id"))
        if password and not password.startswith("{"):
            found[id] = basic(user, password)
        for header in server.iterfind("configuration/httpHeaders/property"):
            if _value(header, "name", environ).lower() == "authorization":
                found[id] = _value(header, "value", environ)
    return found


def _read_settings(found: Found, path: str, text: str) -> str:
    """Returns the folder of its downloads, if the settings name one."""
    from xml.etree import ElementTree

    try:
        top = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError:
        found.add_file(".m2/settings.xml", f"intentcage could not read {path}")  # so that Maven stops too
        return ""
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2]
    logins = _logins(top, found.environ)
    for each in (*top.iterfind("mirrors/mirror"), *top.iter("repository"), *top.iter("pluginRepository")):
        url, id, mirrored = (_value(each, name, found.environ) for name in ("url", "id", "mirrorOf"))
        replaces = id == "central" or {"*", "external:*", "central"}.intersection(re.split(r"\s*,\s*", mirrored))
        found.add_index("maven" if replaces else "other", url, logins.get(id))
        for element in each.iterfind("url"):
            element.text = without_url_logins(url)
    for properties in top.iter("properties"):
        properties[:] = [each for each in properties if without_logins(line := f"{each.tag}={each.text}") == line]
    inside = ElementTree.Element("settings")
    inside.extend(each for each in top if each.tag in _KEPT)
    found.add_file(".m2/settings.xml", ElementTree.tostring(inside, encoding="unicode"))
    return _value(top, "localRepository", found.environ)


def read(found: Found) -> None:
    path = f"{found.home}/.m2/settings.xml"
    own = _read_settings(found, path, text) if (text := text_of(path)) else ""
    if found.has("java"):
        found.add_downloads("maven", own or f"{found.home}/.m2/repository", "pom.xml", link=".m2/repository")
        found.add_downloads("maven-wrapper", f"{found.home}/.m2/wrapper", "mvnw", link=".m2/wrapper")


def trust_stores(environ: Mapping[str, str]) -> list[str]:
    programs = [f"{folder}/java" for folder in environ.get("PATH", "").split(":") if os.path.exists(f"{folder}/java")]
    homes = [
        environ.get("JAVA_HOME", ""),
        *(os.path.dirname(os.path.dirname(os.path.realpath(p))) for p in programs[:1]),
    ]
    stores = [
        f"{home}/{inner}/security/cacerts" for home in homes if os.path.isabs(home) for inner in ("lib", "jre/lib")
    ]
    return list(dict.fromkeys(os.path.realpath(store) for store in stores if os.path.isfile(store)))
