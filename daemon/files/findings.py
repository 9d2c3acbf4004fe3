"""What `survey` finds in a workspace."""

import msgspec


class Git(msgspec.Struct, frozen=True):
    folders: tuple[bytes, ...]
    settings: tuple[bytes, ...] = ()
    warning: str | None = None


class Findings(msgspec.Struct, frozen=True):
    git: Git
    links: tuple[tuple[bytes, bytes], ...]  # each link at the top, with a path that it leads to
