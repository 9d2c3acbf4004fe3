"""What is gathered from the tools' settings for a sandbox."""

import glob
import os
import re
from collections.abc import Iterable, Mapping

from intentcage.client.packages import folder_index
from intentcage.client.packages.files import text_of
from intentcage.client.packages.lookup import Lookup
from intentcage.protocol.messages import Downloads, Index

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def _encodable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


class Found:
    def __init__(self, environ: Mapping[str, str], workspace: str, *, has_image: bool) -> None:
        self.workspace = workspace
        self.real_workspace = os.path.realpath(workspace)
        self.has_image = has_image
        self.environ = environ
        self.home = environ.get("HOME") or os.path.expanduser("~")
        self.indexes: list[Index] = []  # one with no URL says that the caller has that tool
        self.public_hosts: set[str] = set()  # of the rows so far
        self._authorities: dict[str, str] = {}  # by file
        self.home_files: dict[str, str] = {}
        self.env: dict[str, str] = {}
        self.trees: list[str] = []
        self.downloads: list[Downloads] = []

    @property
    def authorities(self) -> str:
        return "\n".join(dict.fromkeys(self._authorities.values()))

    def trust(self, path: str) -> None:
        """The system's are long, and the relay has them."""
        real = os.path.realpath(path)
        if real not in self._authorities and real not in map(os.path.realpath, _SYSTEM_BUNDLES):
            self._authorities[real] = _encodable(text_of(path))

    def has(self, program: str, lookup: Lookup) -> bool:
        """A name on the PATH, or the template of a path. A relative one lies in the workspace."""
        if "/" in program or "$" in program:
            return any(os.path.exists(os.path.join(self.workspace, path)) for path in lookup.values(program))
        return any(os.access(f"{folder}/{program}", os.F_OK) for folder in self.environ.get("PATH", "").split(":"))

    def is_the_projects(self, path: str) -> bool:
        """Whether a command may have written it, or a link on its way. No sandbox has a home in its workspace."""
        top = self.real_workspace.rstrip("/") + "/"
        way = "/"
        for name in () if (self.home + "/").startswith(top) else path.split("/"):
            way = os.path.join(way, name)
            way = os.path.realpath(way) if os.path.islink(way) else way
            if (way + "/").startswith(top):
                return True
        return False

    def settings_in(self, path: str) -> str:
        """Empty if there is no such file, or it is the project's."""
        path = os.path.normpath("/" + re.sub(r"^(?:~|\$HOME)(?=/)", lambda _: self.home, path).lstrip("/"))
        return "" if self.is_the_projects(path) else text_of(path)

    def manifests(self, patterns: Iterable[str]) -> list[str]:
        """The names that fit, in the workspace's top or a folder there."""
        wanted = (folder + pattern for pattern in patterns for folder in ("", "*/"))
        paths = (path for each in wanted for path in glob.iglob(each, root_dir=self.workspace))
        return list(dict.fromkeys(map(os.path.basename, paths)))

    def add_index(self, index: Index) -> None:
        """Once for each role, and with its login if any mention of it has one."""
        bare = Index(index.tool, index.url, None, index.path_tokens)
        if bare in self.indexes:
            self.indexes[self.indexes.index(bare)] = index
        elif not any((each.tool, each.url) == (index.tool, index.url) for each in self.indexes):
            self.indexes.append(index)

    def show_index(self, path: str) -> None:
        if os.path.isabs(path) and os.path.exists(path):
            if (path := os.path.normpath(path)) not in self.trees:
                self.trees += [path, *folder_index.linked_from(path, self.workspace)]

    def add_file(self, name: str, text: str) -> None:
        if text:
            self.home_files[name] = self.home_files.get(name, "") + _encodable(text).removesuffix("\n") + "\n"
