"""What git's subcommands change, and the remotes that they reach."""

import os
import re
import stat

from intentcage.adapters.infer import files, marks, web
from intentcage.adapters.infer.call import Lines, ParsedOptions, ProgramCall, options, table
from intentcage.adapters.infer.needs import Chore

_RECORDS = ("add", "commit", "fetch", "push", "gc", "notes", "repack", "prune", "update-index", "update-ref")
_CHECKS_OUT = ("merge", "rebase", "pull", "cherry-pick", "revert", "am", "bisect", "submodule", "sparse-checkout")
_REMOTE = ("fetch", "pull", "push", "ls-remote")
_VALUED = "-m -F -b -B -c -o -s --message --branch --depth --origin --source --output --output-directory --filter"
_LONGEST_CONFIG = 1 << 16
_RELAYED = re.compile(r"https?://|ssh://[^/:]+(?::22)?(?:/|$)")


def _top(call: ProgramCall) -> str:
    """The top of the work tree."""
    folder = call.cwd
    while folder != call.tree.workspace and call.tree.holds(folder):
        if call.tree.status(folder + "/.git") or folder in call.tree.needs.writes:
            break
        folder = marks.dirname(folder)
    return folder


def _remotes(call: ProgramCall) -> dict[str, str]:
    """The one file that inference reads. Only a host's name ever leaves it."""
    path = call.tree.resolve(_top(call), ".git/config")
    status = call.tree.status(path)
    if not status or not stat.S_ISREG(status.st_mode) or not path.endswith("/.git/config"):
        return {}
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            text = (file.read(_LONGEST_CONFIG) or b"").decode(errors="replace")
    except OSError:
        return {}
    call.tree.budget.spend(len(text) // 50)
    return dict(re.findall(r'\[remote "([^"\n]{1,200})"\][^[]{0,2000}?\burl ?= ?(\S+)', text))


def _as_url(url: str) -> str:
    short = re.match(r"(?:[\w.-]+@)?([\w.-]+):(?!//)", url)
    return f"ssh://{short[1]}" if short else url


def _reach(call: ProgramCall, url: str) -> None:
    web.reach(call.tree.needs, _as_url(url))


def _use_remote(call: ProgramCall, verb: str, found: ParsedOptions) -> None:
    """Only the named remotes of the workspace's own repository are what `pull` and `push` reach."""
    remotes = _remotes(call)
    name = [*found.operands, "origin" if "origin" in remotes else next(iter(remotes), "origin")][0]
    direction = "push" if verb == "push" else "pull"
    own = _top(call) == call.tree.workspace
    for each in remotes if found.has("--all") and verb != "push" else [name]:
        url = _as_url(remotes.get(each, each))
        if own and each in remotes and _RELAYED.match(url):
            call.tree.needs.remotes.setdefault(direction, []).append(url)
        else:
            _reach(call, url)
    link = call.tree.status(call.tree.workspace + "/.git")
    if own and link and stat.S_ISREG(link.st_mode) and re.fullmatch(r"\w[\w.-]*", name):  # its config is elsewhere
        call.tree.needs.remotes.setdefault(direction, [])


def _work_tree(call: ProgramCall, verb: str, found: ParsedOptions) -> list[str] | None:
    """What a subcommand changes besides the git folder, or None if it changes nothing at all."""
    operands = found.operands
    everything = [_top(call)]
    paths = [word if call.tree.status(call.path(word)) else _pathspec(word) for word in operands]
    match verb:
        case "branch" | "tag":
            lists = found.has("-l --list --contains --merged --no-merged --points-at")
            return [] if (operands or found.has("-m")) and not lists else None
        case "remote" | "config":
            return [] if len(operands) > 1 and operands[0] not in ("show", "get-url", "get") else None
        case "stash":
            return None if operands[:1] in (["list"], ["show"]) else [] if operands[:1] == ["drop"] else everything
        case "reset":
            return everything if found.has("--hard --merge --keep") else []
        case "checkout" | "switch":
            if "--" in call.args:
                return paths[len(paths) - len(call.args) + call.args.index("--") + 1 :]
            if found.has("-b -B -c --create") and len(operands) <= found.has("--create"):
                return []
            return operands if operands and all(call.tree.status(call.path(word)) for word in operands) else everything
        case "restore":
            return [] if found.has("-S --staged") and not found.has("-W --worktree") else paths
        case "rm":
            return [] if found.has("--cached") else paths
        case "mv":
            call.run(["mv", *operands])
            return []
        case "worktree":
            return None if operands[:1] == ["list"] else operands[1:2]
    return everything if verb in _CHECKS_OUT else [] if verb in _RECORDS else None


def _pathspec(word: str) -> str:
    """In git's patterns a star matches slashes too."""
    return word.replace("*", marks.UNKNOWN).replace(marks.STAR, marks.UNKNOWN)


def _git(call: ProgramCall) -> Lines | None:
    leading = options(call.args, "-C -c --git-dir --work-tree", in_order=True)
    call = call.within(*leading.values("-C"))
    verb, *args = leading.operands or [""]
    found = options(args, _VALUED)
    operands = found.operands
    call.write(*found.values("--output"))
    if verb in _REMOTE:
        _use_remote(call, verb, found)
    if verb == "clone" and operands:
        _reach(call, operands[0])
        name = marks.basename(operands[0].replace(":", "/")).removesuffix(".git")
        call.write([*operands[1:], name + (".git" if found.has("--bare --mirror") else "")][0])
    elif verb == "init":
        call.write([*operands, "."][0] + ("" if found.has("--bare") else "/.git"))
    elif verb == "clean" and not found.has("-n --dry-run"):
        call.write(*operands or ["."])
    elif verb == "apply" and not found.has("--check --stat"):
        call.write(*files.patched(call, 1))
    elif verb == "archive":
        call.write(*found.values("-o"))
    elif verb == "format-patch" and not found.has("--stdout"):
        call.write(f"{found.value('-o --output-directory', '.')}/{marks.STAR}.patch")
    elif verb == "rev-parse" and found.has("--show-toplevel"):
        return [_top(call)]
    elif verb == "ls-files" and operands:
        return [_pathspec(word) for word in operands]
    elif (changed := _work_tree(call, verb, found)) is not None:
        call.does(Chore.COMMIT)
        call.write(*changed, follow=False)
    return None


TOOLS = table({"git": _git})
