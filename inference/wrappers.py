"""Programs that start other programs."""

import re

from intentcage.inference import marks
from intentcage.inference.call import Lines, ProgramCall, Tool, options, table, unknown


def _prefix(valued: str = "", *, operands: int = 0, outputs: str = "") -> Tool:
    """A program whose own options and first `operands` are followed by a command line."""

    def tool(call: ProgramCall) -> Lines:
        found = options(call.args, f"{valued} {outputs}", in_order=True)
        call.write(*found.values(outputs))
        return call.run(found.operands[operands:])

    return tool


def _env(call: ProgramCall) -> Lines:
    found = options(call.args, "-u --unset -C --chdir", in_order=True)
    start = next((n for n, word in enumerate(found.operands) if not re.match(r"\w+=|-$", word)), len(found.operands))
    call = call.within(*found.values("-C --chdir"))
    argv = found.operands[start:]
    settings = [setting.partition("=") for setting in found.operands[:start]]
    return call.reader.program(argv, call.cwd, call.stdin, {name: value for name, _, value in settings})


def _command(call: ProgramCall) -> Lines | None:
    found = options(call.args, in_order=True)
    return None if found.has("-v -V") else call.run(found.operands)


def _flock(call: ProgramCall) -> Lines:
    lock, *argv = options(call.args, "-w -E --timeout", in_order=True).operands or [""]
    call.write(*([lock] if argv else []))
    return call.script(argv[-1]) if argv[:1] == ["-c"] else call.run(argv)


def _shell(call: ProgramCall) -> Lines | None:
    found = options(call.args, "-o -O --rcfile", in_order=True)
    if found.has("-c") and found.operands:
        return call.script(found.operands[0], found.operands[1:])
    if found.operands and not found.has("-s"):
        call.is_opaque()
        return None
    return call.reader.script("\n".join(call.stdin), ["sh", *found.operands], call.cwd, unknown())


def _xargs(call: ProgramCall) -> Lines:
    valued = "-I -n -L -P -s -d -E -a --max-args --max-procs --delimiter --arg-file"
    found = options(call.args, valued, attached="-i -l -e", in_order=True)
    argv = found.operands or ["echo"]
    items = [line for line in (unknown() if found.has("-a --arg-file") else call.stdin) if line]
    if found.has("-I -i --replace"):
        hole = found.value("-I -i --replace", "{}")
        return [line for item in items for line in call.run(filled(call, argv, hole, item), unknown())]
    if not found.has("-0 --null -d --delimiter"):
        items = [word for item in items for word in item.split()]
    size = found.value("-n --max-args -L")
    step = int(size) if re.fullmatch("[1-9][0-9]{0,5}", size) else len(items) or 1
    batches = [items[start : start + step] for start in range(0, len(items) or 1, step)]
    return [line for batch in batches for line in call.run(argv + batch, unknown())]


def filled(call: ProgramCall, argv: list[str], hole: str, item: str) -> list[str]:
    call.tree.budget.spend(sum(len(word) + word.count(hole) * len(item) for word in argv) // 100)
    return [word.replace(hole, item) for word in argv]


def _parallel(call: ProgramCall) -> None:
    argv = options(call.args, "-j --jobs -n -N", in_order=True).operands
    split = argv.index(":::") if ":::" in argv else len(argv)
    script = " ".join(argv[:split])
    for item in argv[split + 1 :] or call.stdin:
        holes = {"{}": item, "{.}": re.sub(r"\.[^./]*$", "", item), "{/}": marks.basename(item)}
        line = script if any(hole in script for hole in holes) else script + " {}"
        for number, hole in enumerate(holes, 1):
            line = line.replace(hole, f'"${number}"')
        call.script(line, ["sh", *holes.values()])


TOOLS = table(
    {
        "builtin busybox nohup setsid": _prefix(),
        "exec": _prefix("-a"),
        "sudo doas": _prefix("-u -g"),
        "nice ionice": _prefix("-n -c --adjustment"),
        "stdbuf": _prefix("-i -o -e"),
        "time": _prefix("-f --format", outputs="-o --output"),
        "strace": _prefix("-e -p -s", outputs="-o"),
        "timeout": _prefix("-k -s --kill-after --signal", operands=1),
        "watch": lambda call: call.script(" ".join(options(call.args, "-n", in_order=True).operands)),
        "env": _env,
        "command": _command,
        "flock": _flock,
        "sh bash dash zsh ksh": _shell,
        "xargs": _xargs,
        "parallel": _parallel,
    }
)
