"""Package managers, builds, tests and formatters."""

import re

from intentcage.adapters.infer import marks, web
from intentcage.adapters.infer.call import Lines, ProgramCall, Tool, options, table
from intentcage.adapters.infer.needs import Chore

_INSTALLS = ("install", "i", "ci", "add", "remove", "rm", "uninstall", "update", "upgrade", "sync", "lock")
_PYTEST_OUTPUTS = "--junitxml --junit-xml --html --basetemp"


def _builds(outputs: str = "") -> Tool:
    """It runs the project's own code, which may write more than the usual outputs."""

    def tool(call: ProgramCall) -> None:
        call.does(Chore.BUILD)
        call.is_opaque()
        call.write(*options(call.args, outputs).values(outputs))

    return tool


def _compiler(call: ProgramCall) -> None:
    found = options(call.args, "-o -I -L -l -D -U -W -f -m -x -std -include -isystem -MF", attached="-O -g -s")
    stems = [marks.basename(word).rpartition(".")[0] for word in found.operands]
    made = [stem + (".o" if found.has("-c") else ".s") for stem in stems] if found.has("-c -S") else ["a.out"]
    call.write(*found.values("-o") or (made if stems and not found.has("-E") else []), *found.values("-MF"))


def _pip(call: ProgramCall) -> None:
    found = options(call.args, "-t --target -d --dest -w --wheel-dir --prefix -r -c -e -i")
    if found.operands[:1] in (["install"], ["uninstall"], ["download"], ["wheel"], ["sync"]):
        call.does(Chore.INSTALL)
        web.reach_urls(call)
        call.write(*found.values("-t --target -d --dest -w --wheel-dir --prefix"))
        if any(word.startswith(".") for word in found.operands + found.values("-e")):
            call.does(Chore.BUILD)


def _venv(call: ProgramCall) -> None:
    call.write(*options(call.args, "-p --python --prompt").operands or [".venv"])


def _python_project(call: ProgramCall) -> Lines | None:
    verb, *args = options(call.args, in_order=True).operands or [""]
    if verb == "run":
        if call.name == "uv" and "--no-sync" not in args:
            call.does(Chore.INSTALL)
        return call.run(options(args, "--with -p --python --extra --group", in_order=True).operands)
    if verb in ("pip", "venv"):
        return call.run([verb, *args])
    if verb in _INSTALLS:
        call.does(Chore.INSTALL)
        web.reach_urls(call)
        if verb in ("add", "remove"):
            call.write("pyproject.toml")
    elif verb == "build":
        call.does(Chore.BUILD)
    return None


def _node_project(call: ProgramCall) -> Lines | None:
    found = options(call.args, "--prefix -C --cwd", in_order=True)
    call = call.within(*found.values("--prefix -C --cwd"))
    verb, *args = found.operands or ["install" if call.name == "yarn" and not found.given else "help"]
    if verb in ("exec", "x", "dlx"):
        return call.run(options(args, in_order=True).operands)
    if verb in _INSTALLS:
        call.does(Chore.INSTALL)
        web.reach_urls(call)
        if call.cwd != call.tree.workspace:  # the built-in rule has these only at the top
            call.write(
                "package.json", {"npm": "package-lock.json", "yarn": "yarn.lock"}.get(call.name, "pnpm-lock.yaml")
            )
    elif verb == "init":
        call.write("package.json")
    elif verb in ("run", "run-script", "test", "t", "build", "start"):
        _builds()(call)
    return None


def _rewrites(endings: str, *, only_with: str = "", valued: str = "") -> Tool:
    """A formatter, which changes the files of its language in the folders that it is given."""

    def tool(call: ProgramCall) -> None:
        found = options(call.args, f"--config --exclude {valued}")
        if found.has("--check --diff --check-only") or (only_with and not found.has(only_with)):
            return
        for word in found.operands or ["."]:
            inside = [f"{word}/{marks.DEEP}/{marks.STAR}.{ending}" for ending in endings.split()]
            call.write(*inside if call.is_folder(word) else [word])

    return tool


def _ruff(call: ProgramCall) -> None:
    call.write(call.tree.workspace + "/.ruff_cache")
    if call.args[:1] == ["format"] or "--fix" in call.args:
        call.run(["black", *call.args[call.args[0] in ("format", "check") :]])


def _cargo_or_go(call: ProgramCall) -> None:
    verb = "".join(options(call.args).operands[:1])
    if verb == "fmt":
        call.write(f"{marks.DEEP}/{marks.STAR}.{'go' if call.name == 'go' else 'rs'}")
    elif re.fullmatch("build|test|run|check|clippy|bench|doc|clean|vet", verb):
        _builds("-o --target-dir -coverprofile")(call)
        call.write(*(["Cargo.lock"] if call.name == "cargo" else []))


TOOLS = table(
    {
        "make gmake ninja meson ctest tox nox mypy coverage jest vitest mocha mvn gradle gradlew": _builds(),
        "pytest py.test": _builds(_PYTEST_OUTPUTS),
        "cmake": _builds("-B --build"),
        "tsc": _builds("--outDir --outFile"),
        "javac": _builds("-d"),
        "cc c++ gcc g++ clang clang++": _compiler,
        "cargo go": _cargo_or_go,
        "pip": _pip,
        "venv virtualenv": _venv,
        "uv poetry pdm pipenv": _python_project,
        "npm pnpm yarn": _node_project,
        "npx": lambda call: call.run(options(call.args, "-p --package", in_order=True).operands),
        "black isort": _rewrites("py pyi", valued="-l --line-length --profile --select --ignore"),
        "ruff": _ruff,
        "gofmt": _rewrites("go", only_with="-w"),
        "rustfmt": _rewrites("rs", valued="--edition"),
        "clang-format": _rewrites("c h", only_with="-i"),
        "eslint": _rewrites("js jsx mjs cjs ts tsx", only_with="--fix", valued="-c --ext"),
        "prettier": _rewrites("js jsx mjs cjs ts tsx css html json md yaml yml", only_with="-w --write"),
    }
)
