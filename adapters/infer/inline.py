"""Interpreters, and the files and URLs that a program on their command line spells out."""

import ast
import re
import warnings

from intentcage.adapters.infer import marks, text, web
from intentcage.adapters.infer.call import Lines, ProgramCall, options, table
from intentcage.adapters.infer.marks import STAR, UNKNOWN
from intentcage.adapters.infer.needs import Chore

_LONGEST_PROGRAM = 1 << 16
_ON_A_PATH = ("write_text", "write_bytes", "touch", "mkdir", "unlink", "rmdir")
_ON_THE_FIRST = re.compile(
    r"os\.(remove|unlink|mkdir|makedirs|rmdir|chmod)|shutil\.rmtree|.*\.(to_\w+|savefig|savetxt)"
)
_FETCHES = re.compile(r"\b(urlopen|urlretrieve|requests|httpx|aiohttp|fetch)\b")
_NODE_WRITES = re.compile(r"""\b(?:writeFile|appendFile|mkdir|unlink|rm)(?:Sync)?\(\s*['"]([^'"\n]{1,4096})['"]""")
_NODE_TOOL = re.compile(r"node_modules/(?:\.bin|[\w.-]+/bin)/([\w-]+)(?:\.[cm]?js)?$")


def _spelt(node: ast.expr, names: dict[str, str]) -> str:
    """The path that an expression spells."""
    match node:
        case ast.Constant(str(value)):
            return marks.unmarked(value)
        case ast.Name(name):
            return names.get(name, UNKNOWN)
        case ast.JoinedStr(parts):
            return "".join(_spelt(part, names) for part in parts)
        case ast.FormattedValue(value):
            return _spelt(value, names).replace(UNKNOWN, STAR)
        case ast.BinOp(left, ast.Div() | ast.Add() as operator, right):
            return _spelt(left, names) + ("/" if isinstance(operator, ast.Div) else "") + _spelt(right, names)
        case ast.Call(function, parts) if _dotted(function) in ("Path", "pathlib.Path", "os.path.join"):
            return "/".join(_spelt(part, names) for part in parts)
    return UNKNOWN


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _written(node: ast.Call) -> list[ast.expr]:
    name = _dotted(node.func)
    modes = [*node.args[:2], *(keyword.value for keyword in node.keywords if keyword.arg == "mode")]
    writes = any(isinstance(m, ast.Constant) and re.fullmatch(r"[wax][bt+]*|r[bt]?\+b?", str(m.value)) for m in modes)
    if _ON_THE_FIRST.fullmatch(name) or (name in ("open", "io.open", "gzip.open") and writes):
        return node.args[:1]
    if name in ("os.rename", "os.replace", "shutil.move"):
        return node.args[:2]
    if name.startswith("shutil.copy") or name.endswith("urlretrieve"):
        return node.args[1:2]
    if isinstance(node.func, ast.Attribute) and (node.func.attr in _ON_A_PATH or (node.func.attr == "open" and writes)):
        return [node.func.value]
    return []


def _urls(call: ProgramCall, source: str) -> None:
    if _FETCHES.search(source):
        for url in web.URL.findall(source):
            web.reach(call.tree.needs, url)


def _python_source(call: ProgramCall, source: str) -> None:
    if len(source) > _LONGEST_PROGRAM:
        return
    call.tree.budget.spend(len(source) // 20)
    _urls(call, source)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(marks.unmarked(source, "__unknown__"))
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return
    names: dict[str, str] = {}
    nodes = [node for node in ast.walk(module) if isinstance(node, ast.Assign | ast.Call)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
        if isinstance(node, ast.Assign):
            names[_dotted(node.targets[0])] = _spelt(node.value, names)[:4096]
            continue
        for path in (_spelt(each, names).replace("__unknown__", UNKNOWN) for each in _written(node)):
            # A path of which nothing is known is no reason to open the whole folder to a program.
            if path.strip(UNKNOWN + STAR + "/"):
                call.run(["mkdir" if _dotted(node.func).endswith(("mkdir", "makedirs")) else "touch", "--", path])


def _python(call: ProgramCall) -> Lines | None:
    start = next((n for n, word in enumerate(call.args) if word == "-m"), len(call.args))
    found = options(call.args[:start], "-c -W -X", in_order=True)
    module = call.args[start + 1 :]
    if module and not found.operands:
        if module[0] not in ("unittest", "compileall", "py_compile"):
            return call.run(["pyproject-build", *module[1:]] if module[0] == "build" else module)
        call.builds()
        return None
    if found.has("-c"):
        _python_source(call, found.value("-c"))
    elif found.operands[:1] in ([], ["-"]):
        _python_source(call, "\n".join(call.stdin))
    elif found.operands[0] == "setup.py":
        call.does(Chore.BUILD)
    elif marks.basename(found.operands[0]) == "manage.py" and "runserver" in found.operands:
        call.serves(["8000", *options(found.operands[2:]).operands][-1].rpartition(":")[2])
    else:
        _python_source(call, call.source(found.operands[0]))
    web.any_program(call)
    return None


def _perl_or_ruby(call: ProgramCall) -> None:
    found = options(call.args, "-e -E -I -M", attached="-i", in_order=True)
    if found.has("-i"):
        text.in_place(call, found.operands[0 if found.has("-e -E") else 1 :], found.value("-i"))
    else:
        web.any_program(call)


def _node(call: ProgramCall) -> None:
    found = options(call.args, "-e --eval -p -r --require --import --run", in_order=True)
    if found.has("--run"):
        call.run(["npm", "run", found.value("--run")])
        return
    if found.has("--test"):
        call.builds()
        return
    file = "".join(found.operands[:1])
    if tool := _NODE_TOOL.search(file):
        call.run([tool[1], *found.operands[1:]])
        return
    source = found.value("-e --eval -p", (call.source(file) if file else "") or "\n".join(call.stdin))
    call.write(*_NODE_WRITES.findall(source[:_LONGEST_PROGRAM]))
    _urls(call, source[:_LONGEST_PROGRAM])
    web.any_program(call)


TOOLS = table({"python pypy": _python, "perl ruby": _perl_or_ruby, "node": _node})
