"""What is made ready before an agent starts: the folder with its shell, and its home."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import py_compile
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from intentcage.cli.agent.programs.base import Program
from intentcage.client import IntentcageError, Sandbox
from intentcage.inside import shell
from intentcage.kernel.files import links_and_end
from intentcage.protocol.messages import LASTING_HOME as HOME
from intentcage.protocol.messages import Agent

MOST_COPIED = 20_000  # entries of one folder of settings

_SEEDED = f"{HOME}/.intentcage-seeded"
_SHELLS = "sh", "bash", "dash", "zsh"


def system_shells() -> dict[str, str]:
    """Each one's real path, by its names. One that is many programs, as busybox is, cannot be replaced."""
    found = {name: os.path.realpath(f"/bin/{name}") for name in _SHELLS if os.path.exists(f"/bin/{name}")}
    found = {name: path for name, path in found.items() if "sh" in os.path.basename(path)}
    return found | {os.path.basename(path): path for path in found.values()}


def place(workspace: str) -> str:
    """A folder for the kit: its program must run there, its socket's path be short, and no command reach it."""
    for folder in map(os.path.realpath, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")):
        usable = (
            len(os.fsencode(folder)) <= 64
            and os.access(folder, os.W_OK)
            and not os.statvfs(folder).f_flag & os.ST_NOEXEC
        )
        if usable and not Path(folder).is_relative_to(os.path.realpath(workspace)):
            return folder
    raise IntentcageError("no temporary folder outside the workspace lets programs run. Set TMPDIR to one that does.")


def make(kit: Path, agent: Agent, program: Program, workspace: str) -> list[str]:
    """Returns the folders that the agent's sandbox must be shown."""
    python = os.path.realpath(sys.executable)
    files = {name: json.dumps(content) for name, content in program.kit_files.items()}
    real = {name: agent.real(path) for name, path in ({"sh": "/bin/sh"} | system_shells()).items()}
    call = f"__import__('shell').main({agent.tools!r}, {real!r}, {workspace!r})"
    files["bin/bash"] = f"#!{python} -IS\nimport sys\nsys.path.append({str(kit)!r})\n{call}\n"
    for name, text in files.items():
        (kit / name).parent.mkdir(parents=True, exist_ok=True)
        (kit / name).write_text(text)
    py_compile.compile(shell.__file__, str(kit / "shell.pyc"), "shell.py", doraise=True)
    (kit / "path").mkdir()
    for path in (kit, *kit.rglob("*")):
        path.chmod(0o755)
    for name in ("bin/sh", f"bin/{shell.APART}", *(["path/git"] if shutil.which("git") else [])):
        (kit / name).symlink_to(kit / "bin/bash")
    return [str(kit), python, os.path.join(sys.base_prefix, "lib"), *map(str, program.shown)]


def _walk(path: Path, workspace: str, budget: Iterator[int]) -> Iterator[tuple[Path, bool]]:
    """Each entry, and whether it stays a link. One through the workspace does, since a command may have bent it."""
    if next(budget) > MOST_COPIED:
        raise OSError(errno.EFBIG, f"there are more than {MOST_COPIED} entries", str(path))
    way = map(os.fsdecode, links_and_end(bytes(path))) if path.is_symlink() else ()
    stays = any(f"{step}/".startswith(f"{workspace}/") for step in way)
    if stays or path.is_file() or path.is_dir():
        yield path, stays
    if not stays and path.is_dir():
        for each in sorted(path.iterdir()):
            yield from _walk(each, workspace, budget) if each.name != ".git" else ()


def _stamp(source: str | Path, workspace: str) -> str:
    if isinstance(source, Path):
        entries = _walk(source, workspace, itertools.count())
        source = json.dumps([(str(path), path.stat(follow_symlinks=not stays).st_ctime_ns) for path, stays in entries])
    return hashlib.sha256(source.encode(errors="surrogatepass")).hexdigest()


def _upload(box: Sandbox, source: Path, name: str) -> None:
    """Settings are often links into a repository of dotfiles, which the sandbox does not see."""
    with tempfile.TemporaryDirectory(prefix="intentcage-agent-") as folder:
        for path, stays in _walk(source, box.workspace, itertools.count()):
            (copy := Path(folder, name, path.relative_to(source))).parent.mkdir(0o700, parents=True, exist_ok=True)
            if stays:
                copy.symlink_to(path.parent.resolve() / path.readlink())
            elif path.is_file():
                shutil.copy(path, copy)
        box.files.upload(folder, HOME, intents=[])


def shown_to_commands(program: Program, workspace: str) -> list[str]:
    """Skills and the like, with what their links lead to. Commands find them by the path in the agent's home too."""
    tops = [path for name in program.for_commands if (path := program.copies[name]).exists()]
    try:
        entries = [each for top in tops for each in _walk(top, workspace, itertools.count())]
    except OSError as problem:
        raise IntentcageError(f"cannot read your skills: {problem}") from None
    named = [path for path, stays in entries if not stays and (path in tops or path.is_symlink())]
    return list(map(str, [*named, *program.shown]))


def bring_embedded_home(box: Sandbox, program: Program) -> None:
    """Under a daemon that is set up, an agent goes on with the conversations that it has had without one."""
    try:
        if program.embedded_home.is_dir() and not box.files.list(HOME):
            box.files.upload(program.embedded_home, HOME, intents=[])
    except OSError as problem:
        raise IntentcageError(f"cannot copy {program.embedded_home} to the daemon: {problem}") from None


def seed(box: Sandbox, program: Program) -> None:
    """A setting is copied again only when the user's own has changed, so that what the agent saves there lasts."""
    known = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(box.files.read(_SEEDED)))
    sources: dict[str, str | Path] = {name: path for name, path in program.copies.items() if path.exists()}
    sources |= program.texts | program.placeholders
    try:
        stamps = {name: _stamp(source, box.workspace) for name, source in sources.items()}
        for name in sorted(known.keys() | stamps):
            if known.get(name) != stamps.get(name) or name in program.placeholders:
                with contextlib.suppress(FileNotFoundError):
                    box.files.remove(path := f"{HOME}/{name}", intents=[])
                if isinstance(source := sources.get(name), Path):
                    _upload(box, source, name)
                elif source is not None:
                    box.files.write(path, source, intents=[])
        if known != stamps:
            box.files.write(_SEEDED, json.dumps(stamps), intents=[])
    except OSError as problem:
        raise IntentcageError(f"cannot copy your settings into the agent's home: {problem}") from None
