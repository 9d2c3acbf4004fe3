"""cargo: where it builds, the manifests that it changes, and when it may download."""

from intentcage.adapters.infer import web
from intentcage.adapters.infer.call import ProgramCall, options, table
from intentcage.adapters.infer.marks import DEEP, STAR, dirname
from intentcage.adapters.infer.needs import Chore

_VALUED = """-C -p --package --manifest-path --target-dir --target -F --features --config -Z -j --jobs --color --name
    --vcs --edition --registry --root --path --profile --example --test"""
_BUILDS = "build b test t run r check c clippy fix bench doc d rustc nextest package install"
_OTHERS = "new init clean tree metadata fmt help version search info locate-project pkgid login logout owner yank"
_RESOLVES = "add remove rm update fetch generate-lockfile vendor search info install"
_DEPENDENCIES = ("dependencies", "dev-dependencies", "build-dependencies", "target", "workspace")


def _root(call: ProgramCall, package: str) -> str:
    """The folder of the lock file and of `target`."""
    for folder in call.within(package).upwards():
        if "workspace" in call.settings(folder + "/Cargo.toml"):
            return folder
    return package


def _cargo(call: ProgramCall) -> None:
    args = call.args[: call.args.index("--")] if "--" in call.args else call.args
    found = options([word for word in args if not word.startswith("+")], _VALUED)
    call = call.within(*found.values("-C"))
    verb, *operands = found.operands or [""]
    if verb and verb not in f"{_BUILDS} {_RESOLVES} {_OTHERS}".split():  # an alias or a plugin, and most of those build
        verb = "build"
    manifest = found.value("--manifest-path")
    package = call.path(dirname(manifest)) if manifest else call.nearest("Cargo.toml") or call.cwd
    root = _root(call, package)
    target = call.path(found.value("--target-dir", call.variable("CARGO_TARGET_DIR") or root + "/target"))
    offline = found.has("--offline --frozen") or call.variable("CARGO_NET_OFFLINE") == "true"
    if verb == "new":
        call.write(*operands[:1])
    elif verb == "init":
        made = ("Cargo.toml", "src", *([] if found.value("--vcs") == "none" else [".gitignore", ".git"]))
        call.within(*operands[:1]).write(*made)
    elif verb == "clean":
        call.builds(target)
    if verb in ("new", "init") and "workspace" in call.settings(root + "/Cargo.toml"):
        call.write(root + "/Cargo.toml")  # the new package becomes a member
    if verb == "install":
        call.write(*found.values("--root"))
    elif verb in _BUILDS.split():
        # cargo makes the folder under a random name, and renames it.
        call.builds(target, *([] if call.exists(target) else [target + STAR]), *found.values("--root"))
    if verb in _RESOLVES.split():
        call.does(Chore.INSTALL)
        web.reach_urls(call)
    if verb in f"{_BUILDS} {_RESOLVES} tree metadata".split():
        call.write(root + "/Cargo.lock")
        settings = call.settings(root + "/Cargo.toml")
        if not offline and (not settings or "workspace" in settings or any(map(settings.get, _DEPENDENCIES))):
            call.may_download()
    if verb in ("add", "remove", "rm"):
        members = [f"{root}/{DEEP}/Cargo.toml"] if found.has("-p --package") else []
        call.write(package + "/Cargo.toml", root + "/Cargo.toml", *members)
    elif verb == "vendor":
        call.write([*operands, "vendor"][0])
    elif verb == "fmt":
        call.is_opaque()


TOOLS = table({"cargo": _cargo})
