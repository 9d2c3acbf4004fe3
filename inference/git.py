"""What git's subcommands change, and the remotes that they reach."""

import re

from intentcage.inference import files, marks, web
from intentcage.inference.call import Lines, ParsedOptions, ProgramCall, options, table
from intentcage.inference.needs import Chore
from intentcage.policy.git import config

_READS = """annotate apply archive blame cat-file check-attr check-ignore cherry count-objects describe diff diff-files
    diff-index diff-tree for-each-ref format-patch fsck grep help log ls-files ls-remote ls-tree merge-base name-rev
    range-diff reflog rev-list rev-parse shortlog show show-branch show-ref status var verify-commit verify-tag version
    whatchanged clean"""
_CHECKS_OUT = ("merge", "rebase", "pull", "cherry-pick", "revert", "am", "bisect", "sparse-checkout", "mergetool")
# Aliases are not read. These are what nearly everybody means by such names.
_USUAL_ALIASES = {"ci": "commit", "co": "checkout", "sw": "switch", "br": "branch", "st": "status", "lg": "log"}
_REMOTE = ("fetch", "pull", "push", "ls-remote")
_VALUED = (
    "-m -F -b -B -c -o -s --message --branch --depth --origin --source --output --output-directory --filter --file"
)
_PATCH = re.compile(r"\.(patch|diff)$")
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
    """Of a URL, only the host's name ever gets into an intent."""
    return {name: keys["url"] for name, keys in _sections(call, ".git/config", "remote").items() if "url" in keys}


def _sections(call: ProgramCall, file: str, kind: str) -> dict[str, dict[str, str]]:
    """The keys of each section of that kind in a config file, by the section's name."""
    sections: dict[str, dict[str, str]] = {}
    for each in config.readable(call.read(f"{_top(call)}/{file}").encode()):
        if each.section == kind.encode():
            keys = sections.setdefault((each.subsection or b"").decode(), {})
            if each.value is not None:
                keys.setdefault(each.name.decode(), each.value.decode())
    return sections


def _default_remote(call: ProgramCall, remotes: dict[str, str]) -> str:
    branch = call.read(f"{_top(call)}/.git/HEAD").strip().removeprefix("ref: refs/heads/")
    upstream = _sections(call, ".git/config", "branch").get(branch, {}).get("remote", "origin")
    return upstream if upstream in remotes else next(iter(remotes), "origin")


def _as_url(url: str) -> str:
    short = re.match(r"(?:[\w.-]+@)?([\w.-]+):(?!//)", url)
    return f"ssh://{short[1]}" if short else url


def _reach(call: ProgramCall, url: str) -> None:
    web.reach(call.tree.needs, _as_url(url))


def _use_remote(call: ProgramCall, verb: str, found: ParsedOptions) -> None:
    """Only the named remotes of the workspace's own repository are what `pull` and `push` reach."""
    remotes = _remotes(call)
    name = [*found.operands, _default_remote(call, remotes)][0]
    direction = "push" if verb == "push" else "pull"
    own = _top(call) == call.tree.workspace
    for each in remotes if found.has("--all") and verb != "push" else [name]:
        url = _as_url(remotes.get(each, each))
        if own and each in remotes and _RELAYED.match(url):
            call.tree.needs.remotes.setdefault(direction, []).append(url)
        elif verb == "push" and call.is_folder(local := url.removeprefix("file://")):
            call.write(local if call.exists(local + "/HEAD") else local + "/.git")
        else:
            _reach(call, url)
    # In a linked worktree, or a subfolder of a repository, the config is outside the workspace.
    folder = call.tree.workspace + "/.git"
    if own and not call.is_folder(folder) and folder not in call.tree.needs.writes and re.fullmatch(r"\w[\w.-]*", name):
        call.tree.needs.remotes.setdefault(direction, [])


def _submodule(call: ProgramCall, args: list[str]) -> None:
    verb, *rest = options(args, in_order=True).operands or ["status"]
    found = options(rest, "-b --branch --name --depth -j --jobs", in_order=verb == "foreach")
    if verb in ("status", "summary"):
        return
    call.does(Chore.COMMIT)
    top = call.within(_top(call))
    if verb == "add" and found.operands:
        _reach(call, found.operands[0])
        call.write([*found.operands[1:], marks.basename(found.operands[0]).removesuffix(".git")][0])
    if verb in ("add", "set-url", "set-branch"):
        top.write(".gitmodules")
        return
    modules = _sections(call, ".gitmodules", "submodule")
    if not modules and verb == "update":  # an earlier part of the command line brings them
        call.write(*found.operands or ["."])
    for name, keys in modules.items():
        path = top.path(keys.get("path", name))
        if verb == "foreach":
            call.within(path).script(" ".join(found.operands))
        elif verb in ("update", "deinit", "absorbgitdirs"):
            if not found.operands or any(marks.covers(call.path(word), path) for word in found.operands):
                call.write(path)
                cloned = top.exists(f".git/modules/{name}") or call.exists(path + "/.git")
                if verb == "update" and (found.has("--remote") or (found.has("--init") and not cloned)):
                    _reach_submodule(call, keys.get("url", ""))


def _reach_submodule(call: ProgramCall, url: str) -> None:
    """One that lies beside the repository's own remote is no reason to call on the mandate."""
    origin = _as_url(_remotes(call).get("origin", ""))
    if _RELAYED.match(origin) and (url.startswith(".") or _as_url(url).split("/")[:3] == origin.split("/")[:3]):
        call.tree.needs.remotes.setdefault("pull", []).append(origin)
    else:
        _reach(call, url)


def _lfs(call: ProgramCall, args: list[str]) -> None:
    """Its requests are not among those that `pull` and `push` let through, so it needs the remote's host."""
    verb, *operands = options(args, "-I --include -X --exclude").operands or [""]
    if verb in ("", "ls-files", "status", "env", "version", "pointer") or (verb == "track" and not operands):
        return
    call.does(Chore.COMMIT)
    top = call.within(_top(call))
    if verb in ("track", "untrack"):
        call.write(".gitattributes")
    if verb == "track":  # it touches the files that now match, so that git looks at them again
        _write_attributed(call, operands)
    elif verb == "migrate":
        top.write(".")
    elif verb in ("pull", "checkout"):
        lines = [line.split() for line in top.read(".gitattributes").split("\n") if " filter=lfs" in line]
        _write_attributed(top, [words[0] for words in lines] or ["*"])
    if verb in ("pull", "fetch", "push"):
        remotes = _remotes(call)
        url = _as_url(remotes.get([*operands, _default_remote(call, remotes)][0], ""))
        _reach(call, re.sub(r"^ssh://([^/:]+).*", r"https://\1", url))


def _write_attributed(call: ProgramCall, patterns: list[str]) -> None:
    """A pattern with no slash matches at any depth."""
    for pattern in patterns:
        call.write(*marks.from_deep_glob(pattern.lstrip("/") if "/" in pattern else "**/" + pattern))


def _work_tree(call: ProgramCall, verb: str, found: ParsedOptions) -> list[str] | None:
    """What a subcommand changes besides the git folder, or None if it changes nothing at all."""
    operands = found.operands
    everything = [_top(call)]
    paths = [word if call.tree.status(call.path(word)) else _pathspec(word) for word in operands]
    match verb:
        case "branch" | "tag":
            lists = found.has("-l --list --contains --merged --no-merged --points-at")
            return [] if (operands or found.has("-m --set-upstream-to --unset-upstream")) and not lists else None
        case "remote" | "config":
            changes = len(operands) > 1 or found.has("--unset --unset-all --remove-section") or operands == ["update"]
            reads = operands[:1] in (["show"], ["get-url"], ["get"]) or found.has("--get --get-all --get-regexp")
            return found.values("--file") if changes and not reads and not found.has("--global") else None
        case "stash":
            action = "push" if call.args[-len(operands) - 1 :][:1] == ["--"] else [*operands, "push"][0]
            if action == "push":
                return paths[operands[:1] == ["push"] :] or everything
            return None if action in ("list", "show") else [] if action in ("drop", "clear", "create") else everything
        case "reset":
            return everything if found.has("--hard --merge --keep") else []
        case "checkout" | "switch":
            if "--" in call.args[:-1]:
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
            return None if operands[:1] == ["list"] else operands[1 : 3 if operands[:1] == ["move"] else 2]
        case "checkout-index" | "read-tree" | "filter-branch":
            return everything
        case "reflog" if operands[:1] in (["expire"], ["delete"]):
            return []
    # What is left changes only the git folder, or is an alias.
    return everything if verb in _CHECKS_OUT else None if verb in _READS.split() or not verb else []


def _pathspec(word: str) -> str:
    """In git's patterns a star matches slashes too."""
    return word.replace("*", marks.UNKNOWN).replace(marks.STAR, marks.UNKNOWN)


def _git(call: ProgramCall) -> Lines | None:
    leading = options(call.args, "-C -c --git-dir --work-tree", in_order=True)
    call = call.within(*leading.values("-C"))
    verb, *args = leading.operands or [""]
    verb = _USUAL_ALIASES.get(verb, verb)
    found = options(args, _VALUED)
    operands = found.operands
    call.write(*found.values("--output"))
    if verb in _REMOTE:
        _use_remote(call, verb, found)
    elif verb == "remote" and operands[:1] in (["update"], ["prune"]):
        _use_remote(call, "fetch", options(operands[1:] or ["--all"]))
    if verb == "submodule":
        _submodule(call, args)
    elif verb == "lfs":
        _lfs(call, args)
    elif verb == "bundle":
        call.write(*(operands[1:2] if operands[:1] == ["create"] else []))
    elif verb == "clone" and operands:
        _reach(call, operands[0])
        name = marks.basename(operands[0].replace(":", "/")).removesuffix(".git")
        call.write([*operands[1:], name + (".git" if found.has("--bare --mirror") else "")][0])
    elif verb == "init":
        call.write([*operands, "."][0] + ("" if found.has("--bare") else "/.git"))
    elif verb == "clean" and not found.has("-n --dry-run"):
        call.write(*operands or ["."])
    elif verb == "apply" and not found.has("--check --stat"):
        patches = [line for word in operands if _PATCH.search(word) for line in call.read(word).split("\n")]
        if not found.has("--cached"):
            call.write(*files.patched(patches or call.stdin, 1))
        if found.has("--cached --index -3 --3way"):
            call.does(Chore.COMMIT)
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
