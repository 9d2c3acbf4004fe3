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

from intentcage.daemon.stores.systems.system import IMAGES, ROOTFS, ImageFacts
from intentcage.daemon.stores.systems.unprivileged import shelf
from intentcage.daemon.stores.systems.unprivileged.steps import Failed, Steps, program, scratch
from intentcage.kernel import calls
from intentcage.protocol import references
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.systems import Image, Images, Pruned
from intentcage.protocol.units import format_size
from intentcage.protocol.words import printable

_FACTS = "image.json"
_ENTRY_BYTES = 4096  # so that a million empty files count too
_LARGEST_ENVIRONMENT = 1 << 18
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_OURS = ("HOME", "USER", "LOGNAME")  # no command is the image's root


class _Name(msgspec.Struct, frozen=True):
    reference: str
    digest: str
    stamp: list[int]  # of a local image's file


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


class _Config(msgspec.Struct, frozen=True):
    architecture: str = ""
    os: str = ""
    config: _Settings | None = None


def _name_file(reference: str) -> str:
    return f"{shelf.NAMES}/{hashlib.sha256(reference.encode()).hexdigest()}"


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(1 << 24)


def _write(path: str, value: msgspec.Struct) -> None:
    with open(unfinished := f"{path}.{os.getpid()}", "wb") as file:
        file.write(msgspec.json.encode(value))
    os.rename(unfinished, path)


def _facts(digest: str) -> ImageFacts | None:
    try:
        return msgspec.json.decode(_read(f"{IMAGES}/{digest.partition(':')[2]}/{_FACTS}"), type=ImageFacts)
    except FileNotFoundError:
        return None


def _stamp(reference: str) -> list[int]:
    if not references.is_local(reference):
        return []
    kind, path, _ = references.local_parts(reference)
    try:
        status = os.stat(path := f"{path}/index.json" if kind == references.OCI else path)
    except OSError as problem:
        raise IntentcageError(f"cannot read the image {path}: {problem.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise IntentcageError(f"the image {path} is not a file. Name an OCI folder as oci:DIR:TAG.")
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def _is_on_loopback(reference: str) -> bool:
    """As for Docker, such a registry needs no TLS."""
    with contextlib.suppress(ValueError):
        host = urllib.parse.urlsplit(f"//{reference}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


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
        return "docker://" + (re.sub(r"(?:@.*|:[^/]*)\Z", f"@{digest}", self._reference) if digest else self._reference)

    def digest(self) -> str:
        self._top = self._manifest()
        return "sha256:" + hashlib.sha256(self._top).hexdigest()

    def _download_size(self) -> int:
        manifest = msgspec.json.decode(self._top, type=_Manifest)
        ours = [each for each in manifest.manifests if each.platform.get("architecture") == _ARCHITECTURES[calls.NAME]]
        if ours and references.DIGEST.fullmatch(ours[0].digest):
            manifest = msgspec.json.decode(self._manifest(ours[0].digest), type=_Manifest)
        return sum(layer.size for layer in manifest.layers or ())

    def _environment(self, image: str) -> dict[str, str]:
        config = msgspec.json.decode(self._skopeo("inspect", "--config", image), type=_Config)
        if (config.os, config.architecture) != ("linux", _ARCHITECTURES[calls.NAME]):
            made_for = printable(f"{config.os}/{config.architecture}"[:80])
            raise Failed(f"it is for {made_for}, and this machine is linux/{_ARCHITECTURES[calls.NAME]}")
        settings = (config.config and config.config.Env) or []
        if sum(map(len, settings)) > _LARGEST_ENVIRONMENT:
            raise Failed(f"its environment has more than {_LARGEST_ENVIRONMENT} characters")
        pairs = (setting.partition("=") for setting in settings if "\0" not in setting)
        return {name: value for name, equals, value in pairs if name and equals and name not in _OURS}

    def unpack(self, digest: str, work: str) -> ImageFacts:
        total = self._download_size()
        image = f"{self._temporary}/layout:image"
        compression = "--dest-compress-format=gzip", "--dest-compress-level=1"  # umoci reads no zstd
        words = "copy", "--quiet", "--remove-signatures", f"--src-tls-verify={self._verify}", *compression
        self._skopeo(*words, self._source(digest), f"oci:{image}", total=total)  # by digest: a tag can move
        env = self._environment(f"oci:{image}")
        argv = [self._programs[1], "--log=error", "raw", "unpack", "--rootless", "--image", image, ROOTFS.decode()]
        self._steps.run(f"unpacking {self._reference}", argv, lambda: self._size(work), cwd=work, writing_only=work)
        size = self._size(work)
        if os.path.lexists(etc := f"{work}/{ROOTFS.decode()}/etc") and not stat.S_ISDIR(os.lstat(etc).st_mode):
            raise Failed("its /etc is not a folder, and a sandbox needs its own users and hosts there")
        for path, status in shelf.entries(work):
            if stat.S_ISREG(status.st_mode) and status.st_mode & (stat.S_ISUID | stat.S_ISGID):
                os.chmod(os.path.join(os.fsencode(work), path), status.st_mode & 0o777)
        return ImageFacts(digest, env, size)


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
    refresh: bool,
    only: list[str] | None,
    refusal: str,
    most: int,
    environ: Mapping[str, str],
) -> ImageFacts:
    """With `only`, its digest must be one of those."""
    shelf.enter(folder)
    stamp = _stamp(reference)
    facts = None
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        name = msgspec.json.decode(_read(_name_file(reference)), type=_Name)
        facts = _facts(name.digest) if name.stamp == stamp and not refresh else None
    if facts is None or not (only is None or facts.digest in only):
        steps = Steps(pipe)
        try:
            with scratch() as temporary:
                fetch = _Fetch(steps, reference, most, environ, temporary)
                digest = fetch.digest()
                if only is not None and digest not in only:
                    raise IntentcageError(refusal)
                with shelf.making(ImageFacts(digest, {}, 0).folder, steps) as work:
                    if not (facts := _facts(digest)):
                        _write(f"{work}/{_FACTS}", facts := fetch.unpack(digest, work))
                        shelf.publish(work, facts.folder)
        except (Failed, msgspec.DecodeError, OSError) as problem:
            raise IntentcageError(f"cannot use the image {reference}: {_cause(problem)}") from None
        _write(_name_file(reference), _Name(reference, digest, stamp))
    os.utime(f"{facts.folder}/{_FACTS}")
    return facts


def _names() -> Iterator[_Name]:
    for name in os.listdir(shelf.NAMES):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            yield msgspec.json.decode(_read(f"{shelf.NAMES}/{name}"), type=_Name)


def listing(folder: int, pipe: int) -> Images:
    shelf.enter(folder)
    names = list(_names())
    found = []
    for digits in os.listdir(IMAGES):
        with contextlib.suppress(FileNotFoundError):
            if facts := _facts(f"sha256:{digits}"):
                known_as = sorted(name.reference for name in names if name.digest == facts.digest)
                used_at = os.stat(f"{facts.folder}/{_FACTS}").st_mtime
                found.append(Image(facts.digest, known_as, facts.size, used_at, shelf.is_in_use(facts.folder)))
    return Images(sorted(found, key=lambda image: -image.used_at))


def _named(images: list[Image], name: str) -> Image:
    digits = name.removeprefix("sha256:")
    found = [image for image in images if references.spelt_out(name) in image.references]
    found = found or [image for image in images if len(digits) >= 4 and image.digest.startswith(f"sha256:{digits}")]
    if len(found) != 1:
        raise IntentcageError(f"{printable(name[:200])} is not one of your images. `intentcage images` lists them.")
    return found[0]


def prune(folder: int, pipe: int, names: list[str] | None) -> Pruned:
    images = listing(folder, pipe).images
    pruned = Pruned([], [])
    for image in images if names is None else {name: _named(images, name) for name in names}.values():
        with contextlib.suppress(FileNotFoundError):
            if shelf.remove(ImageFacts(image.digest, {}, 0).folder):
                pruned.removed.append(image)
                for reference in image.references:
                    os.unlink(_name_file(reference))
            else:
                pruned.in_use.append(image)
    shelf.sweep()
    return pruned
