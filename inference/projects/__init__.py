"""Package managers and builds. An install gets nothing on use, so all that it writes is named here or by `install`."""

from intentcage.inference.projects import builds, installers, node, python

__all__ = ["TOOLS", "installers"]

TOOLS = builds.TOOLS | installers.TOOLS | node.TOOLS | python.TOOLS
