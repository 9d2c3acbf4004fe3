"""What `survey` finds in a workspace."""

import msgspec


class Remote(msgspec.Struct, frozen=True):
    name: str
    url: str  # as the config has it, after `insteadOf` and without its login
    authorization: str | None = None  # the header's value, if the repository's config has a login for it


class Git(msgspec.Struct, frozen=True):
    folders: tuple[bytes, ...]
    settings: tuple[bytes, ...] = ()
    warning: str | None = None
    remotes: tuple[Remote, ...] = ()


class Findings(msgspec.Struct, frozen=True):
    git: Git
    links: tuple[tuple[bytes, bytes], ...]  # each link at the top, with a path that it leads to
