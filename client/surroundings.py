"""Finds what a sandbox needs of its caller's machine: toolchains, package indexes, settings and downloads.

The Python client does it for itself. For any other, the daemon has it done in a job, with the caller's rights.
"""

import os
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from intentcage.client import packages, toolchain
from intentcage.client.packages import installed
from intentcage.protocol.messages import MOST_INDEXES, MOST_TREES, CreateSandbox, Isolation
from intentcage.protocol.oversight import ToolsInForce
from intentcage.protocol.tools import Tool, Tools


def rows_of(reply: ToolsInForce) -> Tools:
    return msgspec.convert(reply.tools, dict[str, Tool])


def added_to(request: CreateSandbox, environ: Mapping[str, str], rows: Tools) -> CreateSandbox:
    """What the request says itself comes first."""
    path = request.workspace or os.devnull  # beneath which there are no settings
    has_image = request.image is not None or request.snapshot is not None
    tools = packages.configured(environ, path, rows, has_image=has_image)
    if not has_image and request.isolation is not Isolation.WASM:
        installed.read(tools)
        trees, env = toolchain.surroundings(path, environ, tools.trees)
    else:
        trees, env = toolchain.without_toolchains(path, environ, tools.trees)
    request = replace(
        request,
        environ=None,
        env=env | tools.env | (request.env or {}),
        indexes=request.indexes or sorted(tools.indexes, key=lambda index: bool(index.url))[:MOST_INDEXES],
        index_authorities=request.index_authorities or tools.authorities,
        home_files=tools.home_files | (request.home_files or {}),
    )
    if request.workspace is None:  # a machine has no file of the host's
        return request
    home, git_configs = toolchain.home_and_git_configs(environ)
    return replace(
        request,
        trees=[*(request.trees or ()), *trees][:MOST_TREES],
        home=request.home or home,
        git_configs=request.git_configs or git_configs,
        downloads=request.downloads or tools.downloads,
        java_stores=request.java_stores or toolchain.java_stores(environ),
    )
