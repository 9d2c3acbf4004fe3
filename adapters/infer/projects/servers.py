"""Programs that plainly start a server, and the port that each listens on."""

from intentcage.adapters.infer.call import ProgramCall, Tool, options, table


def _server(default: str, port: str = "--port", *, verb: str = "", variable: str = "") -> Tool:
    def tool(call: ProgramCall) -> None:
        found = options(call.args, f"{port} --host")
        call.is_opaque()
        if (not verb or verb in found.operands) and not found.has("--help --version --uds --fd"):
            call.serves(found.value(port, call.variable(variable) or default))

    return tool


def _http_server(call: ProgramCall) -> None:
    found = options(call.args, "-b --bind -d --directory -p --protocol")
    if not found.has("-h --help"):
        call.serves([*found.operands, "8000"][0])


def _gunicorn(call: ProgramCall) -> None:
    call.is_opaque()
    for address in options(call.args, "-b --bind").values("-b --bind"):  # with none, its settings may name one
        call.serves(address.rpartition(":")[2])


def _next(call: ProgramCall) -> None:
    found = options(call.args, "-p --port -H --hostname")
    call.builds(".next", "next-env.d.ts")
    if found.operands[:1] in ([], ["dev"], ["start"]):
        call.serves(found.value("-p --port", call.variable("PORT") or "3000"))


TOOLS = table(
    {
        "http.server": _http_server,
        "uvicorn": _server("8000", variable="UVICORN_PORT"),
        "flask": _server("5000", "-p --port", verb="run", variable="FLASK_RUN_PORT"),
        "http-server": _server("8080", "-p --port", variable="PORT"),
        "gunicorn": _gunicorn,
        "next": _next,
    }
)
