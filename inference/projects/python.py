"""pip, uv, poetry and their like: the environments, manifests and lock files that they change."""

import re

from intentcage.inference import marks, web
from intentcage.inference.call import Lines, ParsedOptions, ProgramCall, options, table
from intentcage.inference.marks import STAR
from intentcage.inference.needs import Chore
from intentcage.protocol import tools

_PIP_OUTPUTS = "-t --target -d --dest -w --wheel-dir --prefix --root --report --log -o --output-file --cache-dir"
_PIP_VALUED = f"{_PIP_OUTPUTS} -r --requirement -c --constraint -e --editable -i -f --find-links -p --python --timeout"
_VALUED = """-C -P --directory --project -p --python --package --with -w --with-requirements --with-editable --from
    --spec --extra --group --only-group --no-group --env-file --index --index-url --default-index --cache-dir --color
    --config-file --name --build-backend --vcs --description -o --output --output-file --out-dir -f --format"""
_CHANGES = "install sync add remove lock update upgrade uninstall"
_SETTINGS: dict[tuple[str, ...], str] = {("python", "pin"): ".python-version", ("env", "use"): ".venv"}
_LOCKS = {name: tools.built_in()[name].locks[0] for name in ("uv", "poetry", "pdm", "pipenv")}


def _install_package(project: ProgramCall) -> None:
    """setuptools leaves these in the source."""
    project.does(Chore.BUILD)
    project.write("build", f"{STAR}.egg-info", f"src/{STAR}.egg-info")


def _pip(call: ProgramCall) -> None:
    found = options(call.args, _PIP_VALUED)
    verb, *wanted = found.operands or [""]
    if verb == "index" or found.has("--outdated"):
        call.does(Chore.INSTALL)
    if verb not in ("install", "uninstall", "download", "wheel", "sync", "compile", "lock"):
        return
    call.does(Chore.INSTALL)
    web.reach_urls(call)
    call.write(*found.values(_PIP_OUTPUTS))
    if verb in ("download", "wheel") and not found.has("-d --dest -w --wheel-dir"):
        call.write(f"{STAR}.whl", f"{STAR}.tar.gz")
    elif verb in ("install", "uninstall", "sync") and not found.has("-t --target --prefix"):
        python = found.value("-p --python")
        given = re.sub(r"/bin/[^/]+$", "", python) if call.exists(python.partition("/bin/")[0] + "/pyvenv.cfg") else ""
        call.write(given or call.variable("VIRTUAL_ENV") or (".venv" if call.exists(".venv") else ""))
    for file in found.values("-r --requirement"):
        wanted += re.findall(r"(?m)^(?:-e |--editable[ =])?(\.[^\s#]*)", call.read(file))
    for word in wanted + found.values("-e --editable"):
        folder = word.partition("[")[0]
        if folder.startswith(".") or "/" in folder or word in found.values("-e --editable"):
            if call.is_folder(folder):
                _install_package(call.within(folder))


def _pip_compile(call: ProgramCall) -> None:
    found = options(call.args, "-o --output-file --extra -P --upgrade-package")
    inputs = [word.removesuffix(".in") + ".txt" for word in found.operands if word.endswith(".in")]
    call.does(Chore.INSTALL)
    call.write(*found.values("-o --output-file") or inputs or ["requirements.txt"])


def _venv(call: ProgramCall) -> None:
    found = options(call.args, "-p --python --prompt")
    if not found.has("-h --help --version"):
        call.write(*found.operands or [".venv"])


def _run_tool(call: ProgramCall, args: list[str]) -> Lines | None:
    """The tool is installed in the sandbox's home."""
    tool, *rest = options(args, _VALUED, in_order=True).operands or [""]
    return call.run([re.split(r"[@=<>\[]", tool)[0], *rest]) if tool else None


def _pipx(call: ProgramCall) -> Lines | None:
    verb, *args = options(call.args, in_order=True).operands or [""]
    if verb in ("install", "upgrade", "inject", "reinstall"):
        call.does(Chore.INSTALL)
    return _run_tool(call, args) if verb == "run" else None


def _sync(call: ProgramCall, *, environment: bool = True) -> None:
    """The members of a uv workspace share the lock file and the environment of a folder above them."""
    project = call.within(call.nearest("pyproject.toml", "Pipfile") or ".")
    root = project.within(project.nearest(_LOCKS[call.name]) or ".")
    root.write(_LOCKS[call.name])
    if environment:
        root.write(call.variable("UV_PROJECT_ENVIRONMENT") or ".venv")
        call.write(call.variable("VIRTUAL_ENV"))


def _run(call: ProgramCall, found: ParsedOptions) -> Lines | None:
    if call.name == "uv" and not found.has("--no-sync --no-project") and call.nearest("pyproject.toml"):
        _sync(call)
    python = ["python", "-m"] if found.has("-m --module") else []
    is_script = "".join(found.operands[:1]).endswith(".py")
    return call.run([*(python or (["python"] if is_script else [])), *found.operands])


def _manager(call: ProgramCall) -> Lines | None:
    leading = options(call.args, _VALUED, in_order=True)
    verb, *args = leading.operands or [""]
    found = options(args, _VALUED if verb != "pip" else "", in_order=verb == "run")
    places = "-C --directory --project"
    call = call.within(*leading.values(places), *found.values(places))
    manifest = f"{call.nearest('pyproject.toml', 'Pipfile') or call.cwd}/"
    manifest += "Pipfile" if call.name == "pipenv" else "pyproject.toml"
    if verb == "run":
        return _run(call, found)
    if verb in ("pip", "venv"):
        return call.run([verb, *args])
    if verb == "tool":
        return call.run(["pipx", *args])
    if verb in _CHANGES.split():
        call.does(Chore.INSTALL)
        web.reach_urls(call)
        _sync(call, environment=verb != "lock")
        if verb in ("add", "remove") or call.name == "pipenv":
            call.write(manifest, *([f"{marks.DEEP}/pyproject.toml"] if found.has("--package") else []))
            call.write(*(word for word in found.operands if found.has("--script") and word.endswith(".py")))
    elif verb == "build":
        call.builds(*found.values("-o --output --out-dir"))
    elif verb == "new" or (verb == "init" and found.operands[:1] not in ([], ["."])):
        call.write(*found.operands[:1])
    elif verb == "init":
        made = "README.md main.py hello.py src .python-version .gitignore .git"
        bare = call.name != "uv" or found.has("--bare")
        call.write("pyproject.toml", *(name for name in made.split() if not bare and not call.exists(name)))
    elif verb == "config" and found.has("--local"):
        call.write("poetry.toml")
    else:
        call.write(*found.values("-o --output --output-file"), _SETTINGS.get((verb, *args[:1]), ""))
    return None


TOOLS = table(
    {
        "pip": _pip,
        "pip-compile": _pip_compile,
        "pip-sync": lambda call: call.run(["pip", "sync"]),
        "venv virtualenv": _venv,
        "uvx": lambda call: _run_tool(call, call.args),
        "pipx": _pipx,
        "uv poetry pdm pipenv": _manager,
    }
)
