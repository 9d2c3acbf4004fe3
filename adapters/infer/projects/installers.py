"""More package managers, of which only their installs are known."""

from intentcage.adapters.infer import web
from intentcage.adapters.infer.call import ProgramCall, Tool, options, table
from intentcage.adapters.infer.needs import Chore


def _installer(verbs: str, files: str = "", *, by_default: bool = False) -> Tool:
    """`by_default`: with no verb it installs too."""

    def tool(call: ProgramCall) -> None:
        found = options(call.args)
        if found.operands[0] in verbs.split() if found.operands else by_default:
            call.does(Chore.INSTALL)
            web.reach_urls(call)
            call.write(*files.split())
        else:
            web.any_program(call)

    return tool


TOOLS = table(
    {
        "bundle bundler": _installer("install update add remove", "Gemfile Gemfile.lock .bundle", by_default=True),
        "gem": _installer("install update"),
        "composer": _installer("install i update require remove", "composer.json composer.lock"),
        "bun": _installer("install i add update remove", "bun.lock bun.lockb"),
        "deno": _installer("install add", "deno.json deno.lock"),
    }
)
