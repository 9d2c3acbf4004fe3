"""Tools that print or filter text: what they print where it may name files, and the few files that they write."""

import re

from intentcage.inference import marks, words
from intentcage.inference.call import Lines, ProgramCall, Tool, options, table
from intentcage.inference.marks import DEEP, STAR, UNKNOWN
from intentcage.inference.needs import MOST_WORDS
from intentcage.inference.tree import TooMany

_HARMLESS = """: [ alias base32 base64 bc break cal cksum clear cmp column comm continue cut df diff dig du exit
    expand expr false file fmt fold free getent groups hexdump host id join jq kill less man md5sum more nl od paste
    pgrep ping printenv ps pstree return rev set sha1sum sha256sum sha512sum shift shopt sleep stat strings test top
    true type umask unexpand uptime w wait wc whereis which who xxd yes zcat bzcat xzcat zgrep"""
_SED_WRITES = re.compile(r"(?:^|[;\n{/$\d])\s{0,8}[gp]{0,2}[wW] +([^\n]+)")
_AWK_WRITES = re.compile(r'\bprintf?\b[^;{}>\n]{0,400}>>?\s*\(?((?:"[^"\n]*"|[^;{}"\n])+)')
_AWK_RUNS = re.compile(r'\bsystem\s*\(((?:"(?:\\.|[^"\\])*"|[^)"]){1,2000})\)')


def _echo(call: ProgramCall) -> Lines:
    flags = [word for word in call.args[:2] if re.fullmatch("-[neE]+", word)]
    text = " ".join(call.args[len(flags) :])
    return (words.unescaped(text) if "e" in "".join(flags) else text).split("\n")


def _printf(call: ProgramCall) -> Lines:
    form, *values = call.args or [""]
    first, *rest = re.split(r"(%[-\d.]{0,8}[a-z])", words.unescaped(form))
    text = ""
    for start in range(0, len(values) or 1, len(rest) // 2 or len(values) or 1):
        call.tree.budget.spend(1 + len(form) // 50)
        given = iter(values[start : start + len(rest)])
        text += first
        for kind, after in zip(rest[::2], rest[1::2], strict=True):
            value = next(given, "")
            text += (value if kind in ("%s", "%d") else STAR) + after
    return text.removesuffix("\n").split("\n")


def _date(call: ProgramCall) -> Lines:
    form = next((word[1:] for word in call.args if word.startswith("+")), "%c")
    return [re.sub(r"%[-_^:]?.", lambda match: UNKNOWN if match[0][-1] in "Dx" else STAR, form)]


def _seq(call: ProgramCall) -> Lines:
    plain = 0 < len(call.args) < 3 and all(re.fullmatch("[1-9][0-9]{0,8}|0", word) for word in call.args)
    return words.sequence(*["1", *call.args][-2:]) if plain else [STAR]


def _basename(call: ProgramCall) -> Lines:
    found = options(call.args, "-s --suffix")
    if found.given:
        return [marks.basename(word).removesuffix(found.value("-s --suffix")) for word in found.operands]
    word, suffix, *_ = [*found.operands, "", ""]
    return [marks.basename(word).removesuffix(suffix)]


def _ls(call: ProgramCall) -> Lines | None:
    found = options(call.args, "-I --ignore -w")
    if found.has("-l -R -s -i -g -o"):
        return None
    lines = []
    for word in found.operands or ["."]:
        if found.has("-d") or not call.is_folder(word):
            lines.append(word)
            continue
        try:
            names = [name for name in call.tree.entries(call.path(word)) if found.has("-a -A") or name[0] != "."]
        except TooMany:
            names = [STAR]
        lines += names if len(names) <= MOST_WORDS else [STAR]
    return lines


def _selects(valued: str, outputs: str = "") -> Tool:
    """A tool that prints some of the lines that it reads."""

    def tool(call: ProgramCall) -> Lines | None:
        found = options(call.args, f"{valued} {outputs}")
        call.write(*found.values(outputs))
        return None if found.operands else call.stdin

    return tool


def _uniq(call: ProgramCall) -> Lines | None:
    found = options(call.args, "-f -s -w")
    call.write(*found.operands[1:2])
    return None if found.operands or found.has("-c") else call.stdin


def _grep(call: ProgramCall) -> Lines | None:
    found = options(call.args, "-e -f -m -A -B -C -g -t --include --exclude --exclude-dir --regexp --glob")
    places = found.operands[0 if found.has("-e -f --regexp") else 1 :]
    recursive = call.name == "rg" or found.has("-r -R --recursive")
    if not found.has("-l -L --files-with-matches --files-without-match"):
        return None if places or recursive or found.has("-o -c -n") else call.stdin
    kinds = [marks.from_glob(glob) for glob in found.values("--include -g --glob") if glob[0] != "!"] or [STAR]
    lines = []
    for place in places or ["."]:
        if call.is_folder(place):
            lines += [f"{place}/{DEEP}/{kind}" for kind in kinds if recursive]
        else:
            lines.append(place)
    return lines


def _sed(call: ProgramCall) -> None:
    found = options(call.args, "-e -f -l --expression --file", attached="-i")
    count = 0 if found.has("-e -f --expression --file") else 1
    for script in found.values("-e --expression") + found.operands[:count]:
        call.write(*_SED_WRITES.findall(script))
    if found.has("-i --in-place"):
        in_place(call, found.operands[count:], found.value("-i --in-place"), follow=found.has("--follow-symlinks"))


def in_place(call: ProgramCall, files: list[str], suffix: str, *, follow: bool = False) -> None:
    """A backup is named too, since a lease covers only a new one, and only with a usual ending."""
    call.write(*files, *(file + suffix for file in files if suffix), follow=follow)


def _joined(expression: str, unknown: str) -> str:
    """An awk expression that puts strings and variables side by side."""
    parts = re.findall(r'"((?:\\.|[^"\\])*)"|([^"\s()]+)', expression)
    return "".join(unknown if variable else words.unescaped(string) for string, variable in parts)


def _awk(call: ProgramCall) -> None:
    found = options(call.args, "-F -v -f -i")
    program, *files = ["", *found.operands] if found.has("-f") else found.operands or [""]
    if found.value("-i") == "inplace":
        in_place(call, files, "")
    call.write(*(_joined(target, STAR) for target in _AWK_WRITES.findall(program[:16384]) if '"' in target))
    for expression in _AWK_RUNS.findall(program[:16384]):
        call.script(_joined(expression, UNKNOWN))


TOOLS = table(
    {
        _HARMLESS: lambda call: None,
        "echo": _echo,
        "printf": _printf,
        "date": _date,
        "seq": _seq,
        "hostname whoami uname nproc uuidgen": lambda call: [STAR],
        "pwd": lambda call: [call.cwd],
        "basename": _basename,
        "dirname": lambda call: [marks.dirname(word) for word in options(call.args).operands],
        "realpath readlink": lambda call: [call.path(word) for word in options(call.args).operands],
        "ls": _ls,
        "cat tac": _selects(""),
        "head tail": _selects("-n -c"),
        "sort": _selects("-k -t -S -T", "-o --output"),
        "shuf": _selects("-n -i", "-o --output"),
        "uniq": _uniq,
        "tr": lambda call: call.stdin if call.args in (["\\n", "\\0"], ["\\n", " "]) else None,
        "grep egrep fgrep rg": _grep,
        "sed": _sed,
        "awk gawk mawk": _awk,
    }
)
