"""Interpreters: the modules that they are told to run, and the files that they edit in place. No program is read."""

from intentcage.inference import text, web
from intentcage.inference.call import Lines, ProgramCall, options, table


def _python(call: ProgramCall) -> Lines | None:
    start = next((n for n, word in enumerate(call.args) if word == "-m"), len(call.args))
    found = options(call.args[:start], "-c -W -X", in_order=True)
    module = call.args[start + 1 :]
    if not module or found.operands:
        web.any_program(call)
    elif module[0] in ("unittest", "compileall", "py_compile", "build"):
        call.builds()
    else:
        return call.run(module)
    return None


def _perl_or_ruby(call: ProgramCall) -> None:
    found = options(call.args, "-e -E -I -M", attached="-i", in_order=True)
    if found.has("-i"):
        text.in_place(call, found.operands[0 if found.has("-e -E") else 1 :], found.value("-i"))
    else:
        web.any_program(call)


TOOLS = table({"python pypy": _python, "perl ruby": _perl_or_ruby})
