"""Reads how the caller's own package managers are set up: their indexes, their settings and their downloads.

No index is taken from a project's files, since an agent may have written them.
"""

from collections.abc import Mapping

from intentcage.client.packages import cargo, go, maven, node, python
from intentcage.client.packages.found import Found


def configured(environ: Mapping[str, str], workspace: str) -> Found:
    found = Found(environ, workspace)
    python.read(found, workspace)
    for tool in (node, cargo, go, maven):
        tool.read(found)
    for name in ("GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"):
        found.trust(environ.get(name, ""))
    return found
