"""Reads how the caller's own tools are set up: their indexes, their settings and their downloads.

What is known of each tool is a row of protocol/tools.toml. No index is taken from a project's files, since an agent
may have written them.
"""

from collections.abc import Mapping

from intentcage.client.packages import downloads, indexes, locked_tokens, settings
from intentcage.client.packages.found import Found
from intentcage.client.packages.lookup import Lookup, Variables
from intentcage.protocol import tools
from intentcage.protocol.messages import Index


def configured(
    environ: Mapping[str, str], workspace: str, rows: tools.Tools | None = None, *, has_image: bool = False
) -> Found:
    """By default under the built-in rows. An image may have a tool that the caller's machine lacks."""
    found = Found(environ, workspace, has_image=has_image)
    variables = Variables(environ, found.home)
    earlier: dict[str, tuple[tools.Tool, Lookup]] = {}
    with_tokens: set[str] = set()
    for name, row in (tools.built_in() if rows is None else rows).items():
        base, beneath = earlier.get(row.reads, (tools.Tool(), None))
        lookup = Lookup(variables, beneath)
        is_here = not row.programs or any(found.has(each, lookup) for each in row.programs)
        if not is_here and not (has_image and (not row.manifests or found.manifests(row.manifests))):
            continue
        if row.programs:
            found.indexes.append(Index(name, ""))
        if has_image and row.of_the_system:
            continue
        files = settings.read(found, row, lookup)
        earlier[name] = row, lookup
        logins = indexes.find(found, name, row, lookup, base.logins)
        settings.carry(found, row, lookup, files, logins.secrets)
        logins.in_a_path |= not with_tokens.isdisjoint((row.reads, row.follows))
        if logins.in_a_path:
            with_tokens.add(name)
        if is_here:
            downloads.find(found, name, row, lookup, logins)
    locked_tokens.put_back(found, (lock for row, _ in earlier.values() for lock in row.locks))
    return found
