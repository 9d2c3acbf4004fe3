"""Formats of a line or two."""

import base64
import os
import re

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.trees import Tree


class GoEnv(Format):
    """What `go env -w` writes."""

    def read(self, text: str) -> Tree:
        return dict(re.findall(r"(?m)^(\w+)=(.*)$", text))

    def decoded(self, tree: Tree) -> Tree:
        return {name: value.split(":") if name.endswith("PATH") else value for name, value in tree.items()}

    def write(self, table: dict[str, Tree]) -> str:
        return "".join(f"{name}={value}\n" for name, value in table.items())


class DenoTokens(Format):
    """TOKEN@HOST or USER:PASSWORD@HOST, with semicolons between them."""

    def read(self, text: str) -> Tree:
        tokens = {}
        for login, _, host in (each.strip().rpartition("@") for each in text.split(";") if "@" in each):
            basic = "Basic " + base64.b64encode(os.fsencode(login)).decode()
            tokens[host] = {"header": basic if ":" in login else f"Bearer {login}"}
        return {"tokens": tokens}


class NugetLogin(Format):
    """Username=NAME;Password=TEXT, in a variable for each source."""

    def decoded(self, tree: Tree) -> Tree:
        pattern = r"(?i)\s*Username=(?P<Username>.*?);\s*Password=(?P<Password>.*?)(?:;ValidAuthenticationTypes=.*)?"
        return {name: match.groupdict() for name, value in tree.items() if (match := re.fullmatch(pattern, value))}
