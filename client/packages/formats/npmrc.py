"""npm's and Yarn 1's files. Each has a syntax of its own, so they go inside line by line and are not written anew."""

import base64
import contextlib
import os
import re

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.sieve import Sieve
from intentcage.client.packages.trees import Tree
from intentcage.protocol.logins import Setting, rewritten, without_logins


class _Lines(Format):
    def inside(self, texts: list[str], sieve: Sieve) -> str:
        def filled_in(setting: Setting, line: str) -> str | None:
            value = sieve.filled(setting.key, setting.value)
            if value is None or "${" in setting.place + setting.key:
                return None
            return line.replace(setting.value, value, 1)

        def wanted(setting: Setting, line: str) -> str | None:
            path = (setting.key,)
            return line if sieve.wants(path) and not (sieve.is_of_the_host(path, "") or sieve.knows(line)) else None

        return rewritten(without_logins(rewritten("\n".join(texts), filled_in)), wanted)


class Npmrc(_Lines):
    def read(self, text: str) -> Tree:
        settings = {}
        for key, line in re.findall(r"(?m)^[ \t]*([^\s;#=]+)[ \t]*=[ \t]*(.*?)\s*$", text):
            is_quoted = line[:1] in ('"', "'")
            settings[key] = line[1:].partition(line[0])[0] if is_quoted else re.split(r"[;#]", line)[0].strip()
        return settings

    def decoded(self, tree: Tree) -> Tree:
        for key in [key for key in tree if key.endswith(":_password")]:
            password = tree.pop(key)
            with contextlib.suppress(ValueError):
                tree[key] = os.fsdecode(base64.b64decode(password))
        return tree


class Yarnrc(_Lines):
    def read(self, text: str) -> Tree:
        return dict(re.findall(r"""(?m)^"?([^\s"#]+)"?[ \t]+"?([^\r\n"]+)""", text))
