"""npm, pnpm and yarn: what they install. What a script of package.json needs, it gets on use."""

import re

from intentcage.inference import marks, web
from intentcage.inference.call import ParsedOptions, ProgramCall, options, table
from intentcage.inference.marks import STAR
from intentcage.inference.needs import Chore
from intentcage.protocol import tools

_FOLDERS = "--prefix -C --dir --cwd"
_VALUED = f"{_FOLDERS} --workspace --filter -F --loglevel --reporter --registry --cache --package"
_INSTALLS = """install i in ci clean-install add remove rm r un uninstall update up upgrade dedupe prune rebuild link
    unlink import fetch"""
_ASKS_THE_INDEX = "view info show outdated audit search"
_READS = "ls list ll la why explain config get set root bin prefix help cache store doctor ping whoami fund licenses"
_LOCKS = {name: tools.built_in()[name].locks[0] for name in ("npm", "pnpm", "yarn")}
_BERRY = (".yarn/cache", ".yarn/unplugged", ".yarn/install-state.gz", ".pnp.cjs", ".pnp.loader.mjs")


def _execute(call: ProgramCall, found: ParsedOptions) -> None:
    if script := found.value("-c --call"):
        call.script(script)
    elif found.operands:
        call.run([marks.basename(re.sub(r"(?<=.)@.*", "", found.operands[0])), *found.operands[1:]])


def _npx(call: ProgramCall) -> None:
    _execute(call, options(call.args, "-p --package -c --call --registry --cache -w --workspace", in_order=True))


def _install(call: ProgramCall, found: ParsedOptions) -> None:
    call.does(Chore.INSTALL)
    web.reach_urls(call)
    if found.has("-g --global"):
        return
    project = call.within(call.nearest("package.json") or ".")
    root = project.within(project.nearest(_LOCKS[call.name], "pnpm-workspace.yaml") or ".")
    project.write("package.json", "node_modules")
    root.write("node_modules", _LOCKS[call.name])
    if call.name == "yarn" and root.exists(".yarnrc.yml"):
        root.write(*_BERRY)
    if call.name == "pnpm":  # it tries whether it can link from its store
        root.write(f"_tmp_{STAR}")


def _parse(call: ProgramCall) -> ParsedOptions:
    """npm takes options anywhere before `--`. The others leave what follows a script's name to the script."""
    if call.name == "npm":
        return options(call.args, f"{_VALUED} -w -c --call")
    leading = options(call.args, _VALUED, in_order=True)
    operands = leading.operands[2:] if leading.operands[:1] == ["workspace"] else leading.operands
    verb, *args = operands or ["install" if call.name == "yarn" and not leading.has("-v --version") else ""]
    rest = options(args, _VALUED, in_order=verb not in _INSTALLS.split())
    return ParsedOptions(leading.given + rest.given, [verb, *rest.operands])


def _manager(call: ProgramCall) -> None:
    found = _parse(call)
    call = call.within(*found.values(_FOLDERS))
    verb, *args = found.operands or [""]
    if not verb or found.has("-h --help") or verb in _READS.split():
        return
    if verb in _INSTALLS.split() or (verb == "audit" and "fix" in args):
        _install(call, found)
    elif verb in _ASKS_THE_INDEX.split():
        call.does(Chore.INSTALL)
    elif verb in ("exec", "x", "dlx"):
        _execute(call, ParsedOptions(found.given, args))
    elif verb in ("init", "pkg") and not (verb == "init" and args):
        call.write(*([] if args[:1] == ["get"] else ["package.json"]))
    else:
        call.builds()


TOOLS = table(
    {
        "npm pnpm yarn": _manager,
        "yarnpkg": lambda call: call.run(["yarn", *call.args]),
        "npx pnpx": _npx,
        "corepack": lambda call: call.run(call.args),
    }
)
