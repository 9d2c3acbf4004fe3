"""Bundler's settings. It reads only a part of YAML, and spells a key as the name of a variable."""

import json

from intentcage.client.packages.formats.tables import Yaml
from intentcage.client.packages.trees import Tree

# Every other key with a dot is the name of a host.
_GROUPS = ("build", "gem", "local", "mirror", "path", "plugin", "github", "ssl")


class Config(Yaml):
    def decoded(self, tree: Tree) -> Tree:
        settings = {}
        for spelt, value in tree.items() if isinstance(tree, dict) else ():
            key = spelt.removeprefix("BUNDLE_").replace("___", "-").replace("__", ".").lower()
            if "." in key and key.partition(".")[0] not in _GROUPS:
                host = key.split("/")[2] if "://" in key else key
                settings[f"logins.{host}.both"] = value if ":" in str(value) else f"{value}:"
            else:
                settings[key] = value
        return settings

    def write(self, table: dict[str, Tree]) -> str:
        return "---\n" + "".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
