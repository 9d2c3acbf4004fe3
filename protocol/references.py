"""How an image is named: in a registry, in an OCI folder, or in an archive from `docker save`."""

import os
import re
from collections.abc import Callable

from intentcage.protocol.words import printable

LONGEST = 4096
OCI = "oci:"
ARCHIVE = "docker-archive:"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

_HUB = "docker.io"
_HOST = r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_IN_A_REGISTRY = re.compile(rf"{_HOST}(?:/[a-z0-9][a-z0-9._-]*)+(?::\w[\w.-]{{0,127}}|@{DIGEST.pattern})", re.ASCII)
_FORMS = "python:3.12, ghcr.io/acme/tools:1, oci:DIR:TAG or saved.tar"


def is_local(reference: str) -> bool:
    return reference.startswith((OCI, ARCHIVE))


def local_parts(reference: str) -> tuple[str, str, str]:
    """Its kind, its path, and any tag with the colon before it."""
    kind = OCI if reference.startswith(OCI) else ARCHIVE
    path, colon, tag = reference.removeprefix(kind).partition(":")
    return kind, path, colon + tag


def pinned(reference: str, digest: str) -> str:
    """The same image by its digest, which a local one cannot be named by."""
    return reference if is_local(reference) else re.sub(r"(?:@.*|:[^/]*)\Z", f"@{digest}", reference)


def spelt_out(text: str, absolute: Callable[[str], str] = str) -> str:
    """With all that Docker lets a user leave out. It checks nothing, so it serves for patterns too."""
    if not is_local(text) and (text.startswith(("/", "./", "../")) or text.endswith((".tar", ".tar.gz", ".tgz"))):
        text = ARCHIVE + text
    if is_local(text):
        kind, path, tag = local_parts(text)
        return kind + os.path.normpath(absolute(path)) + tag
    name, at, digest = text.removeprefix("docker://").partition("@")
    host, slash, path = name.partition("/")
    if not slash or not (host == "localhost" or set(host) & set(".:")):
        host, path = _HUB, name
    if (host := host.lower()) in (_HUB, "index.docker.io", "registry-1.docker.io"):
        host, path = _HUB, path if "/" in path else f"library/{path}"
    if at:
        return f"{host}/{path.partition(':')[0]}@{digest}"
    return f"{host}/{path}" if ":" in path or path.endswith("*") else f"{host}/{path}:latest"


def parse(text: str) -> str:
    """The one spelling by which the rules, the cache and the log know an image. Raises ValueError."""
    shown = printable(text[:200])
    if len(text) > LONGEST or not text.isprintable():
        raise ValueError(f"the name of an image has at most {LONGEST} printable characters: {shown}")
    reference = spelt_out(text.strip())
    if is_local(reference):
        if not local_parts(reference)[1].startswith("/"):
            raise ValueError(f"the image {shown} needs an absolute path")
    elif not _IN_A_REGISTRY.fullmatch(reference):
        raise ValueError(f"'{shown}' is not the name of an image, such as {_FORMS}")
    return reference
