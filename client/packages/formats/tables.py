"""TOML, JSON, YAML and Java's properties. A library is loaded only when a file needs it."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from intentcage.client.packages.formats.format import Format
from intentcage.client.packages.trees import Tree, check_size


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key, ensure_ascii=False)


def _toml_value(value: Tree) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml_key(key)} = {_toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _toml_lines(table: dict[str, Tree], above: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _toml_lines(value, f"{above}{_toml_key(key)}.")
        else:
            yield f"{above}{_toml_key(key)} = {_toml_value(value)}"


class Toml(Format):
    def read(self, text: str) -> Tree:
        import tomllib

        return tomllib.loads(text)

    def write(self, table: dict[str, Tree]) -> str:
        """With dotted keys and no headers, so that a line can be put before or after it."""
        return "\n".join(_toml_lines(table))


class Json(Format):
    def read(self, text: str) -> Tree:
        return json.loads(text)

    def write(self, table: dict[str, Tree]) -> str:
        return json.dumps(table, indent=2)


class Properties(Format):
    def read(self, text: str) -> Tree:
        import javaproperties

        # Java reads the bytes as ISO 8859-1.
        return javaproperties.loads(text.encode(errors="surrogateescape").decode("latin-1"))

    def write(self, table: dict[str, Tree]) -> str:
        import javaproperties

        return javaproperties.dumps(table, timestamp=False)


class Quoted(str):
    """To many tools `"true"` is not `true`, so a value keeps its quotes, and no value gets a type."""


@functools.cache
def _yaml_classes() -> tuple[Any, Any]:
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_scalar(self, node: Any) -> str:
            return Quoted(node.value) if node.style else str(node.value)

    class Dumper(yaml.BaseDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    tags = yaml.resolver.BaseResolver
    Dumper.add_representer(str, lambda to, text: to.represent_scalar(tags.DEFAULT_SCALAR_TAG, text))
    Dumper.add_representer(Quoted, lambda to, text: to.represent_scalar(tags.DEFAULT_SCALAR_TAG, str(text), '"'))
    Dumper.add_representer(list, lambda to, items: to.represent_sequence(tags.DEFAULT_SEQUENCE_TAG, items))
    Dumper.add_representer(dict, lambda to, table: to.represent_mapping(tags.DEFAULT_MAPPING_TAG, table))
    return Loader, Dumper


class Yaml(Format):
    def read(self, text: str) -> Tree:
        import yaml

        try:
            tree = yaml.load(text.encode(errors="replace"), _yaml_classes()[0])  # it makes only texts, lists and tables
        except yaml.YAMLError:
            raise ValueError from None
        check_size(tree)
        return tree or {}

    def write(self, table: dict[str, Tree]) -> str:
        import yaml

        text: str = yaml.dump(table, Dumper=_yaml_classes()[1], sort_keys=False, allow_unicode=True, width=1 << 20)
        return text
