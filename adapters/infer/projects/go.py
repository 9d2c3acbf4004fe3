"""go: the programs that it writes, the module's files that it changes, and when it may download."""

import re

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ParsedOptions, ProgramCall, options, table
from intentcage.adapters.infer.marks import DEEP
from intentcage.adapters.infer.needs import Chore

_PROFILES = "--coverprofile --cpuprofile --memprofile --blockprofile --mutexprofile --trace"
_VALUED = f"""{_PROFILES} --C --o --p --r --tags --ldflags --gcflags --mod --buildmode --run --bench --fuzz --fuzztime
    --count --timeout --covermode --coverpkg --local --html --func"""
_LOADS = ("build", "test", "vet", "run", "generate", "install", "list", "tool", "fix", "fmt", "doc")
_MODULE = re.compile(r'^module[ \t]+"?([^\s"]+)', re.MULTILINE)


def _flags(call: ProgramCall) -> ParsedOptions:
    """Go's flags are whole words, with one dash or two."""
    return options([re.sub(r"^-(?=\w)", "--", word) for word in call.args], _VALUED)


def _program_name(call: ProgramCall, package: str) -> str:
    if package.endswith(".go"):
        return marks.basename(package).removesuffix(".go")
    if package.startswith((".", "/")):
        folder = call.path(package)
        package = [*_MODULE.findall(call.read(folder + "/go.mod")), folder][0]
    return marks.basename(re.sub(r"/v\d+$", "", package))


def _programs(call: ProgramCall, packages: list[str]) -> list[str]:
    """`go build` writes a program only if it is given one package. `./...` may stand for just one."""
    if len(packages) > 1 and not packages[0].endswith(".go"):
        return []
    package = [*packages, "."][0]
    folder = package.removesuffix("/...")
    mains = [] if folder == package else call.glob(f"{folder}/*/main.go") + call.glob(f"{folder}/cmd/*/main.go")
    below = list(map(marks.dirname, mains))
    names = [_program_name(call, each) for each in [folder, *(below if len(below) == 1 else [])]]
    return [name for name in names if not call.is_folder(name)]


def _write_programs(call: ProgramCall, words: list[str]) -> None:
    for word in words:  # go learns the umask from a file of this name
        call.write(word, *([] if call.is_folder(word) else [word + "-go-tmp-umask"]))


def _go(call: ProgramCall) -> None:
    found = _flags(call)
    call = call.within(*found.values("--C"))
    verb, *operands = found.operands or [""]
    module = call.within(call.nearest("go.mod") or ".")
    if verb in _LOADS:
        call.builds()
        requires = "require" in (module.read("go.mod") or "require") and not module.exists("vendor/modules.txt")
        if (requires or any("@" in word for word in operands)) and call.variable("GOPROXY") != "off":
            call.may_download()
            module.write("go.sum")
        if "mod" in (found.value("--mod"), *re.findall(r"-mod=(\w+)", call.variable("GOFLAGS"))):
            module.write("go.mod", "go.sum")
    match [verb, *operands]:
        case ["build", *packages]:
            _write_programs(call, found.values("--o") or _programs(call, packages))
        case ["test", *packages]:
            call.write(*found.values(_PROFILES), *([f"{DEEP}/testdata/fuzz"] if found.has("--fuzz") else []))
            kept = found.has("--c --cpuprofile --memprofile")
            tests = [_program_name(call, package) + ".test" for package in packages or ["."] if kept]
            _write_programs(call, found.values("--o") or tests)
        case ["install", *_]:
            call.write(call.variable("GOBIN"))
        case ["tool", *_]:
            call.write(*found.values("--o"))
        case ["clean", *packages] if not found.has("--cache --testcache --modcache"):
            call.write(*_programs(call, packages))
        case ["mod", "init" | "edit", *_]:
            (call if operands[0] == "init" else module).write("go.mod")
        case ["get", *_] | ["mod", "tidy" | "download" | "vendor" | "graph" | "why" | "verify", *_]:
            call.does(Chore.INSTALL)
            module.write("go.mod", "go.sum", *(["vendor"] if operands[:1] == ["vendor"] else []))
        case ["work", *_]:
            call.within(call.nearest("go.work") or ".").write("go.work", "go.work.sum")


TOOLS = table({"go": _go})
