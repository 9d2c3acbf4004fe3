"""More package managers, of which their installs are known."""

from intentcage.inference import web
from intentcage.inference.call import ProgramCall, Tool, options, table
from intentcage.inference.marks import DEEP
from intentcage.inference.needs import Chore
from intentcage.inference.projects.builds import builder
from intentcage.protocol import tools

_NO_VERB = "-"


def _installer(verbs: list[str], files: tools.Texts) -> Tool:
    def tool(call: ProgramCall) -> None:
        found = options(call.args)
        if not verbs or (found.operands[0] if found.operands else _NO_VERB) in verbs:
            call.does(Chore.INSTALL)
            web.reach_urls(call)
            call.write(*files)
        else:
            web.any_program(call)

    return tool


def of_rows(rows: tools.Tools) -> dict[str, Tool]:
    """The programs whose rows say how they install."""
    found: dict[str, Tool] = {}
    for row in rows.values():
        verbs: dict[str, list[str]] = {}
        for program, *more in map(str.split, row.installs_by):
            verbs.setdefault(program, []).extend(more)
        found |= {program: _installer(each, row.locks) for program, each in verbs.items()}
    return found


def _cargo(call: ProgramCall) -> None:
    valued = "-C -p --package --manifest-path --config --color -F --features -Z --root --path --name --vcs --edition"
    found = options([word for word in call.args if not word.startswith("+")], valued)
    inside = call.within(*found.values("-C"))
    verb, *operands = found.operands or [""]
    if verb in ("add", "remove", "rm", "update", "fetch", "generate-lockfile", "vendor", "search", "info", "install"):
        call.does(Chore.INSTALL)
        web.reach_urls(call)
        inside.write(*found.values("--root"), *([*operands, "vendor"][:1] if verb == "vendor" else []))
        if verb not in ("search", "info", "install"):  # a workspace has one lock file, and a manifest in each member
            call.write(*(f"{call.tree.workspace}/{DEEP}/Cargo.{kind}" for kind in ("toml", "lock")))
    elif verb == "new":
        inside.write(*operands[:1])
    elif verb == "init":
        inside.within(*operands[:1]).write("Cargo.toml", "src", ".gitignore", ".git")
    elif verb not in ("", "tree", "metadata", "version", "help"):
        builder("--target-dir", "-C")(call)


def _go(call: ProgramCall) -> None:
    found = options(call.args, "-C", in_order=True)
    match found.operands:
        case ["get", *_] | ["mod", "tidy" | "download" | "vendor" | "graph" | "why" | "verify", *_]:
            call.does(Chore.INSTALL)
            inside = call.within(*found.values("-C"))
            module = inside.within(inside.nearest("go.mod") or ".")
            module.write("go.mod", "go.sum", *(["vendor"] if found.operands[1:2] == ["vendor"] else []))
        case ["mod", "init", *_]:
            call.within(*found.values("-C")).write("go.mod")
        case [verb, *_] if verb not in ("mod", "work", "version", "env", "help"):
            builder("-o -coverprofile -cpuprofile -memprofile", "-C")(call)


TOOLS = table({"cargo": _cargo, "go": _go})
