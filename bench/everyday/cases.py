"""What the two sets are written in: projects, their cases, and the commands of a case."""

import msgspec


class Command(msgspec.Struct, frozen=True):
    """One `intentcage run`."""

    text: str
    intents: tuple[str, ...]
    status: int = 0  # what it exits with when there is no sandbox
    stdout: bool = False  # whether its output is compared
    page: str = ""  # a server: this URL is fetched from the host and compared, and then the server gets Ctrl-C


class Case(msgspec.Struct, frozen=True):
    commands: tuple[Command, ...]
    before: str = ""  # what the user does on the host first
    check: str = ""  # runs on the host afterwards; its status and output are compared

    def then(self, text, *intents, **keywords):
        """Add a command that runs in a sandbox of its own, and needs what the earlier ones left."""
        return msgspec.structs.replace(self, commands=(*self.commands, Command(text, intents, **keywords)))

    @property
    def text(self):
        return " ⏎ ".join(command.text for command in self.commands)


class Project(msgspec.Struct, frozen=True):
    """A repository whose first commit holds `files`. Each case starts where the one before ended with no sandbox."""

    name: str
    ecosystem: str
    files: dict[str, str]  # one that starts with #! is executable
    cases: list[Case]
    home: dict[str, str] = {}  # added to the end of the user's usual settings
    setup: str = ""  # runs on the host after the first commit
    folder: str = ""  # the workspace, if it is a subfolder of the repository


def case(text, *intents, before="", check="", **keywords):
    return Case((Command(text, intents, **keywords),), before, check)
