"""apt's sources and its logins: sources.list(5) and apt_auth.conf(5). Neither is copied inside."""

import re

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.trees import Tree


def _uncommented(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*\n?", "", text)


class Sources(Format):
    def read(self, text: str) -> Tree:
        text = _uncommented(text)
        urls = re.findall(r"(?m)^[ \t]*deb(?:-src)?\s+(?:\[[^\]]*\]\s+)?(\S+)", text)
        for stanza in re.split(r"\n\s*\n", text):
            if not re.search(r"(?im)^Enabled:\s*(?:no|false)", stanza):
                urls += " ".join(re.findall(r"(?im)^URIs:(.*(?:\n[ \t].*)*)", stanza)).split()
        return {"sources": {url: url for url in urls if url.startswith("http")}}


class Logins(Format):
    """Like ~/.netrc, but a machine may have a scheme and a path. With no scheme, its login is for TLS alone."""

    def read(self, text: str) -> Tree:
        machines = {}
        for entry in re.split(r"(?<!\S)machine\s+", _uncommented(text))[1:]:
            name, *words = entry.split() or [""]
            machines[name if "://" in name else f"https://{name}"] = dict(zip(words[::2], words[1::2], strict=False))
        return machines
