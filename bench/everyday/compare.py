"""What a case left behind, as facts by name, and how two such results differ."""

import hashlib
import itertools
import os
import re
import stat
import subprocess
from pathlib import Path

# Left out: a tool makes these again when they are missing, with the same result.
CACHES = re.compile(
    r"(^|/)(__pycache__|\.pytest_cache|\.ruff_cache|node_modules/\.(cache|vite|vite-temp)"
    r"|target/(\.rustc_info\.json|[^/]+/incremental))$"
)
# The files in these hold times and the paths of caches, so their bytes are not compared. A case's check uses them.
BY_NAME = {"node_modules", ".venv", "target", "build", "bin"}
# In a git folder, these are read through git, or are caches of Git LFS.
_NOT_AS_FILES = {"index", "objects", "refs", "packed-refs", "config", "lfs/tmp", "lfs/cache", "lfs/incomplete"}
_QUESTIONS = {
    "refs": ["for-each-ref", "--format=%(refname) %(objectname) %(symref)"],
    "index": ["ls-files", "--stage", "-v"],
    "config": ["config", "--local", "--list"],
    "fsck": ["fsck", "--connectivity-only", "--no-dangling"],
}


def _content(path):
    data = path.read_bytes()
    if len(data) > 1 << 16 or b"\0" in data:
        return f"{len(data)} bytes, {hashlib.sha256(data).hexdigest()[:16]}"
    return data.decode(errors="backslashreplace")


def _git_facts(folder, name):
    for label, question in _QUESTIONS.items():
        env = {"PATH": os.defpath, "GIT_DIR": str(folder), "GIT_WORK_TREE": str(folder)}
        done = subprocess.run(["git", *question], cwd=folder, env=env, capture_output=True, text=True)
        yield f"{name} ({label})", done.stdout + done.stderr
    pending = list(folder.iterdir())
    while pending:
        inner = str((path := pending.pop()).relative_to(folder))
        if inner in _NOT_AS_FILES:
            continue
        if not path.is_dir():
            yield f"{name}/{inner}", _content(path) if path.is_file() else "not a file"
        elif inner.startswith(("modules/", "worktrees/")) and (path / "HEAD").is_file():
            yield from _git_facts(path, f"{name}/{inner}")
        else:
            pending += path.iterdir()


def _file_facts(folder, prefix, by_name=False):
    for entry in os.scandir(folder):
        name, status = prefix + entry.name, entry.stat(follow_symlinks=False)
        kind = f"{stat.filemode(status.st_mode)} {status.st_uid}:{status.st_gid}"
        if CACHES.search(name):
            continue
        if entry.is_symlink():
            # Which of a package's two versions pnpm links here differs between runs with no sandbox.
            yield name, "a link" if "/.pnpm/node_modules/" in name else f"link to {os.readlink(entry)}"
        elif entry.is_dir() and entry.name.endswith(".git"):
            yield from _git_facts(Path(entry), name)
        elif entry.is_dir():
            yield name, kind
            yield from _file_facts(entry, f"{name}/", by_name or entry.name in BY_NAME)
        elif by_name:
            yield name, "a program" if status.st_mode & stat.S_IXUSR else "a file"
        else:
            yield name, f"{kind}\n{_content(Path(entry))}" if entry.is_file() else kind


def tree_facts(folder):
    return dict(_file_facts(folder, ""))


def facts(code, remotes):
    """The user's projects with their repositories, and the repositories on the git host."""
    return dict(itertools.chain(_file_facts(code, ""), _file_facts(remotes, "git host: ")))


def differences(expected, found):
    """One line for each fact that differs, in the order of `expected`. A missing or extra folder counts once."""
    lines, whole = [], ()
    for name in {**expected, **found}:
        if expected.get(name) == found.get(name) or name.startswith(whole):
            continue
        if name in expected and name in found:
            pairs = itertools.zip_longest(expected[name].split("\n"), found[name].split("\n"), fillvalue="(the end)")
            wanted, got = next((pair for pair in pairs if pair[0] != pair[1]), ("", ""))
            # Long lines are shown from shortly before they part.
            same = next((n for n, (a, b) in enumerate(zip(wanted, got, strict=False)) if a != b), 0)
            start = max(0, same - 50)
            lines.append(f"{name}: {got[start : start + 100]!r} instead of {wanted[start : start + 100]!r}")
        else:
            lines.append(f"{name}: {'missing' if name in expected else 'extra'}")
            whole += (f"{name}/",)
    return lines
