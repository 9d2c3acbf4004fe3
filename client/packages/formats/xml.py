"""XML as Maven and NuGet use it. An element among its like goes by its <id> or <name>, and <add> by its key."""

import re
from typing import TYPE_CHECKING

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.sieve import Sieve
from intentcage.client.packages.trees import Path, Tree
from intentcage.protocol.logins import is_login

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def _parsed(text: str) -> "Element":
    from xml.etree import ElementTree

    try:
        top = ElementTree.fromstring(text.lstrip().encode(errors="replace").decode())
    except ElementTree.ParseError:
        raise ValueError from None
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name: value for name, value in element.attrib.items() if "}" not in name}
    return top


def _keys(element: "Element") -> Path:
    if element.tag == "add" and "key" in element.attrib:
        return (element.attrib["key"],)
    tag = re.sub("_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), element.tag)  # as in My_x0020_Feed
    name = (element.findtext("id") or element.findtext("name") or "").strip()
    return (tag, name) if name else (tag,)


def _tree(element: "Element") -> Tree:
    if not len(element):
        return element.get("value", (element.text or "").strip() or "true")
    table: dict[str, Tree] = {}
    for child in element:
        *above, last = _keys(child)
        place = table.setdefault(above[0], {}) if above else table
        if isinstance(place, dict):
            place[last] = _tree(child)
    return table


def _sift(element: "Element", sieve: Sieve, path: Path) -> bool:
    """Returns whether anything is left of it."""
    if any(is_login(name, value) for name, value in element.attrib.items() if name not in ("key", "value")):
        return False
    if len(element):
        element[:] = [child for child in element if _sift(child, sieve, (*path, *_keys(child)))]
        return len(element) > 0 and not (path and is_login(element.tag))
    if "value" in element.attrib:
        # The key of a source is a name of the user's choice, which may end in `proxy`.
        is_source = "://" in element.attrib["value"] and "_" not in path[-1]
        value = sieve.value(path, element.attrib["value"], "value" if is_source else "")
        element.set("value", value or "")
    else:
        value = element.text = sieve.value(path, (element.text or "").strip()) if path else None
    return value is not None


class Xml(Format):
    def read(self, text: str) -> Tree:
        return _tree(_parsed(text))

    def inside(self, texts: list[str], sieve: Sieve) -> str:
        """Only the last counts, since XML has no way to join two."""
        from xml.etree import ElementTree

        top = _parsed(texts[-1])
        return ElementTree.tostring(top, encoding="unicode") if _sift(top, sieve, ()) else ""
