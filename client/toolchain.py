"""Works out what of the caller's surroundings a sandbox needs: its toolchains, and a few variables."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from intentcage.protocol.messages import MOST_TREES

_PERSONAL = re.compile(r"TZ|TERM|COLORTERM|NO_COLOR|GIT_(?:AUTHOR|COMMITTER)_(?:NAME|EMAIL)|EMAIL")
_CARRIED = re.compile(
    r"PATH|LANG|LANGUAGE|LC_\w+|VIRTUAL_ENV|PYENV_ROOT|PYENV_VERSION|CONDA_PREFIX|JAVA_HOME|DOTNET_ROOT"
    rf"|HOMEBREW_(?:PREFIX|CELLAR|REPOSITORY)|{_PERSONAL.pattern}"
)
_PLACES = re.compile(r"PATH|VIRTUAL_ENV|PYENV_ROOT|CONDA_PREFIX|JAVA_HOME|DOTNET_ROOT|GOROOT|RUSTUP_HOME")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/nix/store")
_NEVER = ("/proc", "/sys", "/dev", "/run")
_BESIDE_BIN = (
    "lib",
    "lib64",
    "libexec",
    "include",
    "pyvenv.cfg",
    "pkg",
    "src",
    "ssl",
    "conf",
    "share",
    "go.env",
    "VERSION",
    "boot",
    "release",
    "jmods",
)
_IN_HOMEBREW = ("Cellar", "opt", "etc/ld.so.cache", "etc/ca-certificates", "etc/openssl@3", "sbin")
# All else in a conda environment belongs to its packages. These hold other environments, downloads and logins.
_NOT_IN_CONDA = re.compile(r"envs|pkgs|conda-bld|conda-meta|etc|var|\.?condarc.*|\..*")
_MOST_PROGRAMS = 2000


def _under(path: str, *folders: str) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


class _Survey:
    def __init__(self, workspace: str, home: str) -> None:
        self._workspace = os.path.realpath(workspace)
        self._home = os.path.realpath(home)
        self._reals: dict[str, str] = {}
        self.trees: dict[str, None] = {}

    def _real(self, path: str) -> str:
        """`os.path.realpath`, but each folder is looked at only once in a survey."""
        if path not in self._reals:
            folder, name = os.path.split(path)
            plain = folder and name not in ("", ".", "..") and not os.path.islink(path)
            self._reals[path] = os.path.join(self._real(folder), name) if plain else os.path.realpath(path)
        return self._reals[path]

    def _in_workspace(self, path: str) -> bool:
        """Also if the path only passes through it. What lies there may have been made by an earlier command."""
        while path != "/":
            if _under(self._real(path), self._workspace):
                return True
            path = os.path.dirname(path)
        return False

    def direct(self, paths: str) -> str:
        """Each path of a list with its `..` resolved, since a sandbox lacks the folders on such a way."""

        def resolved(way: re.Match[str]) -> str:
            return way[0] if self._in_workspace(way[1]) else self._real(way[1])

        return re.sub(r"(?<![^:])/*(/[^:/][^:]*/\.\.)(?![^:/])", resolved, paths)

    def add(self, path: str) -> None:
        real = self._real(path)
        wide = _under(self._home, real) or real.count("/") < 2 or real == "/var/tmp"
        if os.path.exists(real) and not wide and not _under(path, *_SYSTEM) and not _under(real, *_NEVER):
            self.trees[path] = None

    def add_named(self, paths: Iterable[str]) -> None:
        for path in paths:
            if not self._in_workspace("/" + path.lstrip("/")):
                self.add(path)

    def _installation(self, programs: str) -> None:
        """A folder of programs, and what they need beside it. The rest of a home or a project stays hidden."""
        self.add(programs)
        prefix, name = os.path.split(programs)
        if name == "shims":  # pyenv, rbenv, asdf, mise
            for part in ("libexec", "versions", "version", "plugins", "pyenv.d", "rbenv.d", "installs", "bin", "lib"):
                self.add(os.path.join(prefix, part))
        elif name == ".bin" and os.path.basename(prefix) == "node_modules":
            self.add(prefix)
        elif name in ("bin", "sbin") and self._real(prefix) not in (self._home, self._home + "/.local"):
            for part in self._packages_in(prefix):
                self.add(os.path.join(prefix, part))
            if any(os.path.isdir(os.path.join(prefix, part)) for part in ("lib", "libexec", "pkg")):
                project = os.path.lexists(os.path.join(prefix, ".git"))
                for part in ("lib", "libexec") if project else _BESIDE_BIN:
                    self.add(os.path.join(prefix, part))

    @staticmethod
    def _packages_in(prefix: str) -> Iterable[str]:
        if os.path.isdir(prefix + "/conda-meta"):
            return [name for name in os.listdir(prefix) if not _NOT_IN_CONDA.fullmatch(name)]
        return _IN_HOMEBREW if os.path.isdir(prefix + "/Cellar") else ()

    def _hops(self, path: str) -> Iterator[str]:
        for _ in range(40):
            if not os.path.islink(path):
                return
            path = os.path.normpath(os.path.join(self._real(os.path.dirname(path)), os.readlink(path)))
            yield path

    def _python_behind(self, programs: str) -> None:
        """The interpreter of a virtualenv. It is shown only if it really is a Python installation."""
        folders = [os.path.dirname(hop) for hop in self._hops(os.path.join(programs, "python"))]
        with contextlib.suppress(OSError):
            if os.path.isfile(config := os.path.join(os.path.dirname(programs), "pyvenv.cfg")):
                with open(config, errors="surrogateescape") as file:
                    folders += re.findall(r"(?m)^home\s*=\s*(/[^\0\n]*?)\s*$", file.read(1 << 16))[:1]
        for folder in map(os.path.normpath, folders):
            library = os.path.join(os.path.dirname(folder), "lib")
            if os.path.basename(folder) == "bin" and not self._in_workspace(folder) and os.path.isdir(library):
                if any(os.path.isfile(os.path.join(library, name, "os.py")) for name in os.listdir(library)):
                    self._installation(folder)

    def visit(self, programs: str) -> None:
        with contextlib.suppress(OSError):
            if _under(programs, *_SYSTEM) or not os.path.isdir(programs):
                return
            self._python_behind(programs)
            if self._in_workspace(programs):
                return
            self._installation(programs)
            with os.scandir(programs) as listing:
                links = [entry.path for entry in listing if entry.is_symlink()][:_MOST_PROGRAMS]
            for folder in {os.path.dirname(hop) for link in links for hop in self._hops(link)} - {programs}:
                # pipx, uv and Homebrew link each tool from an installation of its own.
                if (
                    os.path.basename(folder) == "bin"
                    and not _under(folder, *_SYSTEM)
                    and not self._in_workspace(folder)
                ):
                    self._installation(folder)
                    self._python_behind(folder)
            for link in links:
                if os.path.isfile(link) and not any(map(self._in_workspace, self._hops(link))):
                    self.add(self._real(link))

    def shown(self) -> list[str]:
        folders = tuple(path + "/" for path in self.trees)
        return [path for path in self.trees if not path.startswith(folders)][:MOST_TREES]


def surroundings(
    workspace: str, environ: Mapping[str, str], more: Iterable[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """The trees and the variables that make the programs on the caller's PATH work, with `more` trees."""
    home = environ.get("HOME") or os.path.expanduser("~")
    survey = _Survey(workspace, home)
    environ = {name: survey.direct(value) if _PLACES.fullmatch(name) else value for name, value in environ.items()}
    env = {name: value for name, value in environ.items() if _CARRIED.fullmatch(name)}
    folders = [
        os.path.normpath("/" + each.lstrip("/")) for each in env.get("PATH", "").split(":") if each.startswith("/")
    ]
    for folder in dict.fromkeys(folders):
        survey.visit(folder)
    for name in (".venv", "venv"):
        survey.visit(os.path.join(workspace, name, "bin"))
    for name in ("JAVA_HOME", "GOROOT"):
        if os.path.isabs(environ.get(name, "")):
            survey.visit(os.path.normpath(environ[name] + "/bin"))
    survey.add_named(more)
    rustup = environ.get("RUSTUP_HOME") or os.path.join(home, ".rustup")
    if os.path.isabs(rustup) and os.path.isdir(rustup) and any(os.path.exists(f + "/rustup") for f in folders):
        survey.trees[rustup] = None
        env["RUSTUP_HOME"] = rustup
    return survey.shown(), env


def without_toolchains(
    workspace: str, environ: Mapping[str, str], more: Iterable[str]
) -> tuple[list[str], dict[str, str]]:
    """For a sandbox with a system of its own, which has neither the caller's programs nor their locale."""
    survey = _Survey(workspace, environ.get("HOME") or os.path.expanduser("~"))
    survey.add_named(more)
    return survey.shown(), {name: value for name, value in environ.items() if _PERSONAL.fullmatch(name)}


def home_and_git_configs(environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """Where the caller's own git looks for its settings: git-config(1)."""
    home = environ.get("HOME") or os.path.expanduser("~")
    usual = [f"{environ.get('XDG_CONFIG_HOME') or home + '/.config'}/git/config", f"{home}/.gitconfig"]
    own = [environ["GIT_CONFIG_GLOBAL"]] if environ.get("GIT_CONFIG_GLOBAL") else usual
    return home if os.path.isabs(home) else "", [
        path for path in (environ.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig", *own) if os.path.isabs(path)
    ]


def java_stores(environ: Mapping[str, str]) -> list[str]:
    """Where the caller's Java keeps the authorities that it trusts."""
    programs = [f"{folder}/java" for folder in environ.get("PATH", "").split(":") if os.path.exists(f"{folder}/java")]
    homes = [
        environ.get("JAVA_HOME", ""),
        *(os.path.dirname(os.path.dirname(os.path.realpath(p))) for p in programs[:1]),
    ]
    stores = [
        f"{home}/{inner}/security/cacerts" for home in homes if os.path.isabs(home) for inner in ("lib", "jre/lib")
    ]
    return list(dict.fromkeys(os.path.realpath(store) for store in stores if os.path.isfile(store)))
