"""Fetches an image with skopeo and unpacks it with umoci. Also lists and removes images.

`images/DIGITS/` has `rootfs` and `image.json`. `names/HASH` says which digest a reference had when it was fetched.
"""

import contextlib
import hashlib
import ipaddress
import json
import os
import re
import stat
import urllib.parse
from collections.abc import Iterator, Mapping

import msgspec

from intentcage.daemon.files.tree import Tree
from intentcage.daemon.stores.systems.system import (
    FACTS,
    IMAGES,
    NAMES,
    ROOTFS,
    ImageConfig,
    ImageFacts,
    Name,
    facts_of,
    name_file,
    read,
    stamp_of,
)
from intentcage.daemon.stores.systems.unprivileged import shelf
from intentcage.daemon.stores.systems.unprivileged.steps import Failed, Steps, program, scratch
from intentcage.kernel import calls
from intentcage.kernel.files import closing, own_path, read_small
from intentcage.protocol import apt_sources, references
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.systems import Image, Images, Pruned
from intentcage.protocol.units import format_size
from intentcage.protocol.words import printable

_ENTRY_BYTES = 4096  # so that a million empty files count too
_LARGEST_ENVIRONMENT = 1 << 18
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_OURS = ("HOME", "USER", "LOGNAME")  # they go by the sandbox's user
_MOST_SOURCES = 64


class _Blob(msgspec.Struct, frozen=True):
    digest: str = ""
    size: int = 0
    platform: dict[str, object] = {}


class _Manifest(msgspec.Struct, frozen=True):
    """Or a list of manifests."""

    layers: list[_Blob] | None = None
    manifests: list[_Blob] = []


class _Settings(msgspec.Struct, frozen=True):
    Env: list[str] | None = None
    User: str | None = None
    WorkingDir: str | None = None


class _Config(msgspec.Struct, frozen=True):
    architecture: str = ""
    os: str = ""
    config: _Settings | None = None


def _write(path: str, value: msgspec.Struct) -> None:
    with open(unfinished := f"{path}.{os.getpid()}", "wb") as file:
        file.write(msgspec.json.encode(value))
    os.rename(unfinished, path)


def _is_on_loopback(reference: str) -> bool:
    """As for Docker, such a registry needs no TLS."""
    with contextlib.suppress(ValueError):
        host = urllib.parse.urlsplit(f"//{reference}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _sources(folder: str) -> list[str]:
    found = []
    with closing(os.open(f"{folder}/{ROOTFS.decode()}", os.O_PATH)) as top:
        tree = Tree(top)
        more = (name for name in tree.names(b"etc/apt/sources.list.d") if name.endswith((b".list", b".sources")))
        for path in (b"etc/apt/sources.list", *(b"etc/apt/sources.list.d/" + name for name in sorted(more))):
            with contextlib.suppress(OSError), tree.open(path) as pinned:
                if stat.S_ISREG(os.fstat(pinned).st_mode):
                    found += apt_sources.urls_in(read_small(own_path(pinned), limit=1 << 16).decode(errors="replace"))
    return list(dict.fromkeys(found))[:_MOST_SOURCES]


def _described(digest: str, settings: _Settings, size: int, folder: str) -> ImageFacts:
    pairs = (setting.partition("=") for setting in settings.Env or () if "\0" not in setting)
    env = {name: value for name, equals, value in pairs if name and equals}
    config = ImageConfig(settings.User or "", settings.WorkingDir or "", env.get("HOME", ""), _sources(folder))
    return ImageFacts(digest, {name: value for name, value in env.items() if name not in _OURS}, size, config)


class _Fetch:
    def __init__(self, steps: Steps, reference: str, most: int, environ: Mapping[str, str], temporary: str) -> None:
        self._steps = steps
        self._reference = reference
        self._most = most
        self._environ = environ
        self._temporary = temporary
        self._programs = program("skopeo", "skopeo umoci"), program("umoci", "skopeo umoci")
        self._is_local = references.is_local(reference)
        self._verify = "true" if self._is_local or not _is_on_loopback(reference) else "false"

    def _skopeo(self, *words: str, total: int = 0) -> bytes:
        argv = [self._programs[0], "--tmpdir", self._temporary, *words]
        step = f"{'reading' if self._is_local else 'fetching'} {self._reference}"
        return self._steps.run(step, argv, lambda: self._size(self._temporary), total, env=self._environ, cwd="/")

    def _size(self, folder: str) -> int:
        size = 0
        for _, status in shelf.entries(folder):
            if (
                size := size + max(status.st_size // status.st_nlink if status.st_nlink else 0, _ENTRY_BYTES)
            ) > self._most:
                raise Failed(f"it takes more than {format_size(self._most)}. To allow more, raise sandbox.image_size")
        return size

    def _manifest(self, digest: str = "") -> bytes:
        return self._skopeo("inspect", "--raw", f"--tls-verify={self._verify}", self._source(digest))

    def _source(self, digest: str) -> str:
        if self._is_local:
            return self._reference
        return "docker://" + (references.pinned(self._reference, digest) if digest else self._reference)

    def digest(self) -> str:
        self._top = self._manifest()
        return "sha256:" + hashlib.sha256(self._top).hexdigest()

    def _download_size(self) -> int:
        manifest = msgspec.json.decode(self._top, type=_Manifest)
        ours = [each for each in manifest.manifests if each.platform.get("architecture") == _ARCHITECTURES[calls.NAME]]
        if ours and references.DIGEST.fullmatch(ours[0].digest):
            manifest = msgspec.json.decode(self._manifest(ours[0].digest), type=_Manifest)
        return sum(layer.size for layer in manifest.layers or ())

    def _settings(self, image: str) -> _Settings:
        words = "inspect", "--config", f"--tls-verify={self._verify}", image
        config = msgspec.json.decode(self._skopeo(*words), type=_Config)
        if (config.os, config.architecture) != ("linux", _ARCHITECTURES[calls.NAME]):
            made_for = printable(f"{config.os}/{config.architecture}"[:80])
            raise Failed(f"it is for {made_for}, and this machine is linux/{_ARCHITECTURES[calls.NAME]}")
        settings = config.config or _Settings()
        if sum(map(len, settings.Env or ())) > _LARGEST_ENVIRONMENT:
            raise Failed(f"its environment has more than {_LARGEST_ENVIRONMENT} characters")
        return settings

    def complete(self, facts: ImageFacts) -> ImageFacts:
        """For an image that an earlier release has unpacked."""
        if self._is_local and self.digest() != facts.digest:
            raise Failed("its file has changed since it was unpacked")
        return _described(facts.digest, self._settings(self._source(facts.digest)), facts.size, facts.folder)

    def unpack(self, digest: str, work: str) -> ImageFacts:
        total = self._download_size()
        image = f"{self._temporary}/layout:image"
        compression = "--dest-compress-format=gzip", "--dest-compress-level=1"  # umoci reads no zstd
        words = "copy", "--quiet", "--remove-signatures", f"--src-tls-verify={self._verify}", *compression
        self._skopeo(*words, self._source(digest), f"oci:{image}", total=total)  # by digest: a tag can move
        settings = self._settings(f"oci:{image}")
        argv = [self._programs[1], "--log=error", "raw", "unpack", "--rootless", "--image", image, ROOTFS.decode()]
        self._steps.run(f"unpacking {self._reference}", argv, lambda: self._size(work), cwd=work, writing_only=work)
        size = self._size(work)
        if os.path.lexists(etc := f"{work}/{ROOTFS.decode()}/etc") and not stat.S_ISDIR(os.lstat(etc).st_mode):
            raise Failed("its /etc is not a folder, and a sandbox needs its own users and hosts there")
        for path, status in shelf.entries(work):
            if stat.S_ISREG(status.st_mode) and status.st_mode & (stat.S_ISUID | stat.S_ISGID):
                os.chmod(os.path.join(os.fsencode(work), path), status.st_mode & 0o777)
        return _described(digest, settings, size, work)


def _cause(problem: Exception) -> str:
    """skopeo's own words stand in a line of its log."""
    found = re.search(r'level=fatal msg=(".*")', str(problem))
    with contextlib.suppress(ValueError):
        return printable(json.loads(found[1])) if found else str(problem).lstrip("⨯ ")  # noqa: RUF001
    return str(problem)


def obtain(
    folder: int,
    pipe: int,
    reference: str,
    only: list[str] | None,
    refusal: str,
    most: int,
    environ: Mapping[str, str],
    facts: ImageFacts | None,
) -> ImageFacts:
    """With `only`, its digest must be one of those. With `facts`, it is there, and only its config is missing."""
    shelf.enter(folder)
    stamp = stamp_of(reference)
    steps = Steps(pipe)
    try:
        with scratch() as temporary:
            fetch = _Fetch(steps, reference, most, environ, temporary)
            if facts is None:
                digest = fetch.digest()
                if only is not None and digest not in only:
                    raise IntentcageError(refusal)
                with shelf.making(ImageFacts(digest, {}, 0).folder, steps) as work:
                    if not (facts := facts_of(folder, digest)):
                        _write(f"{work}/{FACTS}", facts := fetch.unpack(digest, work))
                        shelf.publish(work, facts.folder)
                _write(name_file(reference), Name(reference, digest, stamp))
            if facts.config is None:
                _write(f"{facts.folder}/{FACTS}", facts := fetch.complete(facts))
    except (Failed, msgspec.DecodeError, OSError) as problem:
        raise IntentcageError(f"cannot use the image {reference}: {_cause(problem)}") from None
    return facts


def _names(folder: int) -> Iterator[Name]:
    for name in os.listdir(NAMES):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            yield msgspec.json.decode(read(folder, f"{NAMES}/{name}"), type=Name)


def listing(folder: int, pipe: int, kept: set[str]) -> Images:
    """`kept` are the digests that snapshots and stopped sandboxes need."""
    shelf.enter(folder)
    names = list(_names(folder))
    found = []
    for digits in os.listdir(IMAGES):
        with contextlib.suppress(FileNotFoundError):
            if facts := facts_of(folder, f"sha256:{digits}"):
                known_as = sorted(name.reference for name in names if name.digest == facts.digest)
                used_at = os.stat(f"{facts.folder}/{FACTS}").st_mtime
                in_use = facts.digest in kept or shelf.is_in_use(facts.folder)
                found.append(Image(facts.digest, known_as, facts.size, used_at, in_use))
    return Images(sorted(found, key=lambda image: -image.used_at))


def _named(images: list[Image], name: str) -> Image:
    digits = name.removeprefix("sha256:")
    found = [image for image in images if references.spelt_out(name) in image.references]
    found = found or [image for image in images if len(digits) >= 4 and image.digest.startswith(f"sha256:{digits}")]
    if len(found) != 1:
        raise IntentcageError(f"{printable(name[:200])} is not one of your images. `intentcage images` lists them.")
    return found[0]


def prune(folder: int, pipe: int, kept: set[str], names: list[str] | None) -> Pruned:
    images = listing(folder, pipe, kept).images
    pruned = Pruned([], [])
    for image in images if names is None else {name: _named(images, name) for name in names}.values():
        with contextlib.suppress(FileNotFoundError):
            if image.digest not in kept and shelf.remove(ImageFacts(image.digest, {}, 0).folder):
                pruned.removed.append(image)
                for reference in image.references:
                    os.unlink(name_file(reference))
            else:
                pruned.in_use.append(image)
    shelf.sweep()
    return pruned
