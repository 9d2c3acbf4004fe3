"""What `survey` finds in a workspace."""

import msgspec

from intentcage.policy.places import Beside, Had, Ignored, Places

HOME = b"/home/sandbox"
"""Where a blank sandbox has its home, and where that stays if it cannot have the caller's path."""


def usual_configs(home: bytes) -> list[bytes]:
    """Where git has a user's own settings."""
    return [b"/etc/gitconfig", home + b"/.config/git/config", home + b"/.gitconfig"]


class HomeFile(msgspec.Struct, frozen=True):
    """A file for a sandbox's home. Several of one name are joined."""

    name: bytes
    content: bytes
    is_link: bool = False


class Remote(msgspec.Struct, frozen=True):
    name: str
    url: str  # as the config has it, after `insteadOf` and without its login
    authorization: str | None = None  # the header's value, if the repository's config has a login for it
    of_submodule: bool = False
    spelt: str = ""  # as the config has it before `insteadOf`, if that is otherwise
    to_push: bool = False  # it comes from `pushInsteadOf`


class Repository(msgspec.Struct, frozen=True):
    folders: tuple[bytes, ...]
    tips: bytes  # the commits that it names, one on each line. The first is checked out


class Git(msgspec.Struct, frozen=True):
    """`Places` says what these mean."""

    folders: tuple[bytes, ...]
    settings: tuple[bytes, ...] = ()
    warning: str | None = None
    remotes: tuple[Remote, ...] = ()
    configs: tuple[bytes, ...] = ()
    hook_folders: tuple[bytes, ...] = ()
    repositories: tuple[bytes, ...] = ()
    strangers: tuple[bytes, ...] = ()
    work_trees: dict[bytes, Repository] = msgspec.field(default_factory=dict)
    signs: bool = False  # its settings, or the caller's, name a key or ask for signatures


class Findings(msgspec.Struct, frozen=True):
    git: Git
    links: tuple[tuple[bytes, bytes], ...]  # each link that a forbid may name, with a path that it leads to
    ignores_case: bool = False
    own_modules: frozenset[bytes] = frozenset()
    above: bytes = b""
    ignored: Ignored = Ignored()
    hidden_above: Ignored = Ignored()
    manifests: frozenset[bytes] = frozenset()  # those of the wanted names that some folder has
    home_files: tuple[HomeFile, ...] = ()
    authorities: bytes = b""
    hooks: tuple[bytes, ...] = ()  # the folders of the caller's own
    other_work_trees: tuple[bytes, ...] = ()  # their `.git` files
    linked: tuple[tuple[bytes, bytes], ...] = ()

    def added_beside(self, places: Places, folder: bytes, had: Had) -> Places:
        """For what was found in that folder. `{git}`, `{ignored}` and the remotes include an added one's."""
        own = self.added_to(places)
        fields = ["links", "git_configs", "git_settings", "repositories", "work_trees", "linked"]
        fields += ["strangers"] if had is not Had.SHOWN else []
        fields += ["git", "remotes", "submodules"] if had is Had.ADDED and not self.above else []
        joined = {name: tuple(dict.fromkeys((*getattr(places, name), *getattr(own, name)))) for name in fields}
        ignored = places.ignored
        if had is Had.ADDED:
            ignored = Ignored(ignored.named + own.ignored.named, ignored.excepted + own.ignored.excepted)
        return msgspec.structs.replace(
            places,
            **joined,
            ignored=ignored,
            ignores_case=places.ignores_case or own.ignores_case,
            beside=(*places.beside, Beside(folder, had, self.own_modules)),
        )

    def added_to(self, places: Places) -> Places:
        git = self.git
        return msgspec.structs.replace(
            places,
            git=git.folders,
            git_settings=git.settings,
            git_configs=git.configs,
            hook_folders=git.hook_folders,
            repositories=git.repositories,
            strangers=git.strangers,
            work_trees=tuple((folder, tree) for tree, each in git.work_trees.items() for folder in each.folders),
            own_modules=self.own_modules,
            above=self.above,
            ignored=self.ignored,
            hidden_above=self.hidden_above,
            remotes=tuple(dict.fromkeys(remote.url for remote in git.remotes if not remote.of_submodule)),
            submodules=tuple(dict.fromkeys(remote.url for remote in git.remotes if remote.of_submodule)),
            links=self.links,
            linked=self.linked,
            ignores_case=self.ignores_case,
        )
