"""What the hooks of a repository do when git runs them."""

import re

from intentcage.adapters.infer.call import ProgramCall, options, table
from intentcage.adapters.infer.needs import Chore

_COMMITTING = ("prepare-commit-msg", "commit-msg", "post-commit")
_HOOKS = {
    "commit": ("pre-commit", *_COMMITTING, "post-rewrite"),
    "merge": ("pre-merge-commit", *_COMMITTING[:2], "post-merge"),
    "pull": ("post-merge",),
    "rebase": ("pre-rebase", "post-rewrite"),
    "checkout": ("post-checkout",),
    "switch": ("post-checkout",),
    "push": ("pre-push",),
}
_VERIFYING = ("pre-commit", "pre-merge-commit", "commit-msg", "pre-push")
_MANAGER = re.compile(r"\bhook-impl\b|\bcall_lefthook\b|\bOVERCOMMIT_DISABLE\b")
_MANAGERS_SETTINGS = (".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", "lefthook.yaml", ".overcommit.yml")
_HOOKS_PATH = re.compile(r'^[ \t]{0,16}hookspath[ \t]{0,16}=[ \t]{0,16}"?([^"\n]+)', re.IGNORECASE | re.MULTILINE)


def run(top: ProgramCall, verb: str, *, verifies: bool) -> None:
    """`top` is at the top of the work tree, where git starts hooks."""
    names = [name for name in _HOOKS.get(verb, ()) if verifies or name not in _VERIFYING]
    if top.is_folder(".git"):
        folder = [".git/hooks", *_HOOKS_PATH.findall(top.read(".git/config"))][-1].strip()
        if folder.rstrip("/").endswith("/_"):  # husky's own scripts, which start those in the folder above
            paths = [f"{folder}/../{name}" for name in names]
        else:
            paths = [f"{folder}/{name}" for name in names if _is_executable(top, f"{folder}/{name}")]
    else:  # the git folder is outside the workspace, so the hooks that the project ships count as installed
        paths = [f"{folder}/{name}" for folder in (".husky", ".githooks") for name in names]
        if "pre-commit" in names and any(map(top.exists, _MANAGERS_SETTINGS)):
            top.write(".")
    for path in filter(top.exists, paths):
        _hook(top, path)


def _is_executable(call: ProgramCall, word: str) -> bool:
    status = call.tree.status(call.path(word))
    return bool(status and status.st_mode & 0o111)


def _hook(top: ProgramCall, path: str) -> None:
    formats = path.endswith("/pre-commit")
    if _MANAGER.search(top.read(path, any_name=True)):
        if formats:
            top.write(".")
        top.does(Chore.BUILD)
        return
    with top.following(path) as following:
        if following.first:
            top.run_file(path, [".git/COMMIT_EDITMSG"] if path.endswith("commit-msg") else [])
    if formats and following.met_unknown:
        top.write(".")


def _manager(call: ProgramCall) -> None:
    """Each puts unstaged changes aside and back, so it writes files that none of its hooks does."""
    verb = "".join(options(call.args).operands[:1])
    if verb in ("install", "uninstall"):
        call.does(Chore.COMMIT)
    elif verb == "autoupdate":
        call.write(".pre-commit-config.yaml")
    elif verb in ("", "run") and not options(call.args).has("-V --version -h --help"):
        call.does(Chore.COMMIT)
        call.write(call.nearest(".git") or call.tree.workspace)


TOOLS = table({"pre-commit pre_commit prek lefthook lint-staged nano-staged pretty-quick": _manager})
