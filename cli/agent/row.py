"""What is particular to an agent, as far as data can say it. Each has a TOML file in `programs`."""

import tomllib
from importlib import resources

import msgspec


class Folder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One with the user's settings. Its name is its path in the agent's home, and in the user's unless it is moved."""

    moved_by: str = ""  # where it is if that variable is set, as in "$XDG_CONFIG_HOME/opencode"
    copied: list[str] = []  # names or globs. Nothing that may hold a key
    for_commands: list[str] = []  # copied too, and commands can read these
    shown: list[str] = []  # not copied, since its settings name them by their whole path. Commands can read these


class ServerFields(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How its settings spell MCP servers."""

    at: str = "mcpServers"  # the table that has them by name
    command: str = "command"  # a program, or a list that has its arguments too
    args: str = "args"  # "" where `command` is that list
    env: str = "env"
    cwd: str = "cwd"
    inherited: str = ""  # a list of the user's variables that the server gets too


class LoginFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where it keeps a subscription's tokens as JSON, and by which keys."""

    folder: str
    file: str
    renewal: str  # the URL of OAuth's token endpoint
    at: str = ""  # the table that has the tokens
    access: str = "access_token"
    refresh: str = "refresh_token"
    id: str = ""
    expires: str = ""  # in milliseconds. Without it, the access token is a JWT that says so
    renewed: str = ""  # when that was last done
    kept: list[str] = []  # what else the agent gets of the file
    locks: list[str] = []  # in the folder, for a renewal. With a slash at its end it is a folder, and else for flock
    write_locks: list[str] = []  # the same, for a change of the file


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """In `arguments` and `set`, {kit} is the folder of our own files and {home} the agent's home."""

    arguments: list[str] = []  # before the user's
    passed: list[str] = []  # regular expressions, for the variables of the user's that it gets
    withheld: list[str] = []  # the same, for those of them that it does not
    set: dict[str, str] = {}
    folders: dict[str, Folder] = {}
    servers: ServerFields = ServerFields()
    login: LoginFile | None = None


def load(name: str) -> Row:
    text = resources.files("intentcage.cli.agent.programs").joinpath(f"{name}.toml").read_text()
    return msgspec.convert(tomllib.loads(text), Row)
