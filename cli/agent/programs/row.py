"""What is particular to an agent, as far as data can say it. Each has a TOML file beside its code."""

import tomllib
from importlib import resources

import msgspec


class Folder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One with the user's settings. Its name is its path in the agent's home, and in the user's unless it is moved."""

    moved_by: str = ""  # where it is if that variable is set, as in "$XDG_CONFIG_HOME/opencode"
    copied: list[str] = []  # names or globs. Nothing that may hold a key
    for_commands: list[str] = []  # copied too, and commands can read these


class ServerFields(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How its settings spell MCP servers."""

    at: str = "mcpServers"  # the table that has them by name
    command: str = "command"  # a program, or a list that has its arguments too
    args: str = "args"  # "" where `command` is that list
    env: str = "env"
    cwd: str = "cwd"


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """In `arguments` and `set`, {kit} is the folder of our own files and {home} the agent's home."""

    arguments: list[str] = []  # before the user's
    passed: list[str] = []  # regular expressions, for the variables of the user's that it gets
    withheld: list[str] = []  # the same, for those of them that it does not
    set: dict[str, str] = {}
    folders: dict[str, Folder] = {}
    servers: ServerFields = ServerFields()


def load(name: str) -> Row:
    text = resources.files("intentcage.cli.agent.programs").joinpath(f"{name}.toml").read_text()
    return msgspec.convert(tomllib.loads(text), Row)
