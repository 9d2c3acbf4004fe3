"""Package managers, builds, tests and servers."""

from intentcage.adapters.infer.projects import builds, cargo, go, installers, node, python, servers

TOOLS = {
    name: tool
    for module in (builds, cargo, go, installers, node, python, servers)
    for name, tool in module.TOOLS.items()
}
