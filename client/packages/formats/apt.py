"""apt's sources and its logins: sources.list(5) and apt_auth.conf(5). Neither is copied inside."""

import re

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.trees import Tree
from intentcage.protocol.apt_sources import uncommented, urls_in


class Sources(Format):
    def read(self, text: str) -> Tree:
        return {"sources": {url: url for url in urls_in(text)}}


class Logins(Format):
    """Like ~/.netrc, but a machine may have a scheme and a path. With no scheme, its login is for TLS alone."""

    def read(self, text: str) -> Tree:
        machines = {}
        for entry in re.split(r"(?<!\S)machine\s+", uncommented(text))[1:]:
            name, *words = entry.split() or [""]
            machines[name if "://" in name else f"https://{name}"] = dict(zip(words[::2], words[1::2], strict=False))
        return machines
