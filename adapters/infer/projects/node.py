"""npm, pnpm and yarn: what they install, and the scripts of package.json that they run."""

import fnmatch
import re
import shlex

from intentcage.adapters.infer import marks, web
from intentcage.adapters.infer.call import Lines, ParsedOptions, ProgramCall, options, table
from intentcage.adapters.infer.marks import DEEP, STAR
from intentcage.adapters.infer.needs import Chore

_FOLDERS = "--prefix -C --dir --cwd"
_VALUED = f"{_FOLDERS} --workspace --filter -F --loglevel --reporter --registry --cache --package --pack-destination"
_INSTALLS = """install i in ci clean-install add remove rm r un uninstall update up upgrade dedupe prune rebuild link
    unlink import fetch install-test it"""
_ASKS_THE_INDEX = "view info show outdated audit search"
_READS = """ls list ll la why explain config get set root bin prefix help cache store doctor ping whoami fund licenses
    query publish login logout workspaces"""
_LOCKS = {"npm": ["package-lock.json"], "pnpm": ["pnpm-lock.yaml"], "yarn": ["yarn.lock"]}
_BERRY = (".yarn/cache", ".yarn/unplugged", ".yarn/install-state.gz", ".pnp.cjs", ".pnp.loader.mjs")
_MEMBER = re.compile(r"""^[ \t]{0,16}-[ \t]{1,16}['"]?([^'"\s#]+)""", re.MULTILINE)
_MOST_MEMBERS = 200


def _member_globs(project: ProgramCall) -> list[str]:
    manifest = project.settings("package.json")
    listed = manifest.texts("workspaces") + manifest.part("workspaces").texts("packages")
    return listed + _MEMBER.findall(project.read("pnpm-workspace.yaml"))


def _root(project: ProgramCall) -> ProgramCall:
    """The top of the monorepo, or the project itself."""
    return next(filter(_member_globs, map(project.within, project.upwards())), project)


def _members(root: ProgramCall) -> list[ProgramCall]:
    globs = [glob for glob in _member_globs(root)[:_MOST_MEMBERS] if not glob.startswith("!")]
    globs = [glob.replace("**", depth) for glob in globs for depth in (["*", "*/*"] if "**" in glob else [""])]
    folders = [word for glob in globs for word in root.glob(glob.rstrip("/") + "/")]
    members = (root.within(folder) for folder in dict.fromkeys(folders) if "node_modules" not in folder)
    return [member for member in members if member.exists("package.json")][:_MOST_MEMBERS]


def _selected(call: ProgramCall, found: ParsedOptions) -> list[ProgramCall]:
    """The packages that a command is for. A filter that follows dependencies or changes stands for all."""
    project = call.within(call.nearest("package.json") or ".")
    filters = found.values("--workspace --filter -F" + (" -w" if call.name == "npm" else ""))
    if call.name == "pnpm" and found.has("-w --workspace-root"):
        return [_root(project)]
    if not filters and not found.has("--workspaces -ws --ws -r --recursive"):
        return [project]

    def fits(member: ProgramCall, word: str) -> bool:
        name = member.settings("package.json").text("name")
        named = any(fnmatch.fnmatchcase(each, word[:200]) for each in (name[:214], marks.basename(name[:214])))
        inside = any(marks.covers(call.path(each), member.cwd) for each in marks.from_deep_glob(word))
        return named or inside or bool(re.search(r"\.\.\.|[!\[]", word))

    members = _members(_root(project))
    chosen = [member for member in members if not filters or any(fits(member, word) for word in filters)]
    return chosen + ([project] if found.has("--include-workspace-root") or not members else [])


def _script(project: ProgramCall, name: str, args: list[str]) -> bool:
    """Whether the package has it."""
    manifest = project.settings("package.json")
    if not (text := manifest.part("scripts").text(name)):
        return False
    line = " ".join([text, *map(shlex.quote, args)])
    known = {f"npm_package_{key}": manifest.text(key) for key in ("name", "version")}
    known |= {f"npm_package_config_{key}": str(value) for key, value in manifest.part("config").items()}
    with project.following(f"{name} {line}") as following:
        if following.first:
            project.reader.program(["sh", "-c", line], project.cwd, project.stdin, known)
    if following.met_unknown:
        project.did_unknown(name)
    return True


def _run_script(project: ProgramCall, name: str, args: list[str]) -> bool:
    if name not in project.settings("package.json").part("scripts"):
        return False
    _script(project, "pre" + name, [])
    _script(project, name, args)
    _script(project, "post" + name, [])
    return True


def _run(project: ProgramCall, name: str, args: list[str]) -> None:
    project.is_opaque()
    if _run_script(project, name, args):
        return
    if not project.settings("package.json"):  # it is yet to be made, or cannot be read
        project.builds()
    elif project.name != "npm":
        project.run([name, *args])


def _execute(call: ProgramCall, found: ParsedOptions, *, fetches: bool) -> Lines | None:
    if script := found.value("-c --call"):
        return call.script(script)
    package, *args = found.operands or [""]
    if not package:
        return None
    name = marks.basename(re.sub(r"(?<=.)@.*", "", package))
    installed = name == package and call.nearest(f"node_modules/.bin/{name}") and not found.has("-p --package")
    if fetches and not installed and not found.has("--no --no-install --offline"):
        call.may_download()
    if name.startswith("create-"):
        call.write(*options(args, "-t --template").operands[:1])
    return call.run([name, *args])


def _npx(call: ProgramCall) -> Lines | None:
    found = options(call.args, "-p --package -c --call --registry --cache -w --workspace", in_order=True)
    for project in _selected(call, found) if found.has("--workspace --workspaces") else [call]:
        _execute(project, found, fetches=True)
    return None


def _install(call: ProgramCall, projects: list[ProgramCall], found: ParsedOptions) -> None:
    call.does(Chore.INSTALL)
    web.reach_urls(call)
    if found.has("-g --global"):
        return
    root = _root(call.within(call.nearest("package.json") or "."))
    root.write("node_modules", *_LOCKS[call.name], *(_BERRY if call.name == "yarn" and _is_berry(root) else ()))
    for project in projects:
        project.write("package.json", "node_modules")
    if call.name == "pnpm":  # it tries whether it can link from its store
        root.write(f"_tmp_{STAR}")


def _is_berry(root: ProgramCall) -> bool:
    return root.exists(".yarnrc.yml") or bool(
        re.match(r"yarn@[2-9]", root.settings("package.json").text("packageManager"))
    )


def _as_filters(args: list[str]) -> list[str]:
    """yarn's words for workspaces, as the options that the others have."""
    match args:
        case ["workspace", name, *rest]:
            return ["--workspace", name, *rest]
        case ["workspaces", "run", *rest]:
            return ["--workspaces", "run", *rest]
        case ["workspaces", "foreach", *rest]:
            return ["--workspaces", *options(rest, "--include --exclude --from -j --jobs", in_order=True).operands]
    return args


def _parse(call: ProgramCall) -> ParsedOptions:
    """npm takes options anywhere before `--`. The others leave what follows a script's name to the script."""
    if call.name == "npm":
        return options(["--workspaces" if word == "-ws" else word for word in call.args], f"{_VALUED} -w -c --call")
    leading = options(call.args, _VALUED, in_order=True)
    found = options(_as_filters(leading.operands), _VALUED, in_order=True)
    verb, *args = found.operands or ["install" if call.name == "yarn" and not leading.has("-v --version") else ""]
    if verb in f"run exec dlx {_INSTALLS} pack".split():
        rest = options(args, _VALUED, in_order=verb in ("run", "exec", "dlx"))
    else:
        rest = ParsedOptions([], args)
    return ParsedOptions(leading.given + found.given + rest.given, [verb, *(w for w in rest.operands if w != "--")])


def _manager(call: ProgramCall) -> None:
    found = _parse(call)
    call = call.within(*found.values(_FOLDERS))
    verb, *args = found.operands or [""]
    if not verb or found.has("-h --help"):
        return
    projects = _selected(call, found)
    if verb in _INSTALLS.split() or (verb == "audit" and "fix" in args):
        _install(call, projects, found)
    elif verb in _ASKS_THE_INDEX.split():
        call.does(Chore.INSTALL)
    elif verb == "create" or (verb == "init" and options(args).operands):
        _execute(call, ParsedOptions([], ["create-" + "".join(args[:1]), *args[1:]]), fetches=True)
    elif verb == "init":
        call.within(*found.values("-w --workspace")[:1]).write("package.json")
        call.write("package.json")
    elif verb in ("exec", "x", "dlx"):
        for project in projects if found.has("-w --workspace --filter -F --workspaces -r --recursive") else [call]:
            _execute(project, ParsedOptions(found.given, args), fetches=verb == "dlx" or call.name == "npm")
    else:
        for project in projects:
            _in_package(project, verb, args, found)


def _in_package(project: ProgramCall, verb: str, args: list[str], found: ParsedOptions) -> None:
    if verb in ("run", "run-script"):
        if args:
            _run(project, args[0], args[1:])
    elif verb == "pack":
        project.write(f"{found.value('--pack-destination', '.')}/{STAR}.tgz")
        for name in ("prepack", "prepare", "postpack"):
            _script(project, name, [])
    elif verb == "version":
        if args:
            project.write("package.json", "package-lock.json")
            _run_script(project, verb, [])
            if "--no-git-tag-version" not in project.args:
                project.run(["git", "commit"])
    elif verb == "pkg":
        project.write(*([] if args[:1] == ["get"] else ["package.json"]))
    elif verb in ("test", "t", "start", "stop", "restart") or (project.name != "npm" and verb not in _READS.split()):
        _run(project, "test" if verb == "t" else verb, args)


def _run_all(call: ProgramCall) -> None:
    """npm-run-all takes patterns of scripts' names."""
    project = call.within(call.nearest("package.json") or ".")
    for word in options(call.args).operands:
        pattern = word.partition(" ")[0][:200].replace(STAR, "*")
        for name in fnmatch.filter(project.settings("package.json").part("scripts"), pattern):
            _run_script(project, name, [])


def _concurrently(call: ProgramCall) -> None:
    for word in options(call.args, "-n --names -c --prefix-colors -p --prefix -s --success").operands:
        short = re.match(r"(?:npm|pnpm|yarn):(.+)", word)
        call.run(["run-s", short[1]] if short else ["sh", "-c", word])


def _each_member(call: ProgramCall) -> None:
    """turbo and lerna run scripts in every package."""
    call.builds(*([f"{DEEP}/.turbo"] if call.name == "turbo" else []))
    for name in options(call.args, "--filter -F --scope").operands:
        for member in _members(_root(call)):
            _run_script(member, name, [])


def _rimraf(call: ProgramCall) -> None:
    call.run(["rm", "-r", "--", *(each for word in options(call.args).operands for each in marks.from_deep_glob(word))])


TOOLS = table(
    {
        "npm pnpm yarn": _manager,
        "yarnpkg": lambda call: call.run(["yarn", *call.args]),
        "npx pnpx": _npx,
        "corepack shx": lambda call: call.run(call.args),
        "cross-env": lambda call: call.run(["env", *call.args]),
        "npm-run-all run-s run-p": _run_all,
        "concurrently": _concurrently,
        "turbo lerna": _each_member,
        "rimraf": _rimraf,
        "mkdirp": lambda call: call.run(["mkdir", *call.args]),
        "husky": lambda call: call.does(Chore.COMMIT),
    }
)
