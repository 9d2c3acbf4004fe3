"""Package managers, builds, tests, formatters and servers, and the project's files that say what they will run."""

from intentcage.adapters.infer.projects import (
    builds,
    cargo,
    formatters,
    go,
    installers,
    make,
    node,
    python,
    servers,
    typescript,
)

TOOLS = {
    name: tool
    for module in (builds, cargo, formatters, go, installers, make, node, python, servers, typescript)
    for name, tool in module.TOOLS.items()
}
