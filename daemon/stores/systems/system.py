"""What the jobs tell the daemon of an image or a kit, and how a sandbox holds one."""

import contextlib
import fcntl
import hashlib
import os
import stat
from typing import Annotated

import msgspec

from intentcage.daemon.files.tree import Tree
from intentcage.daemon.stores.systems.machines import Header
from intentcage.protocol import references
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Isolation

IMAGES = "images"
KITS = "kits"
NAMES = "names"
FACTS = "image.json"
ROOTFS = b"rootfs"

KVM = "kvm"
EMULATION = "tcg"


class ImageConfig(msgspec.Struct, frozen=True):
    user: str
    workdir: str
    home: str
    sources: list[str]  # of apt's


class ImageFacts(msgspec.Struct, frozen=True):
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    env: dict[str, str]
    size: int
    config: ImageConfig | None = None  # an earlier release did not keep it

    @property
    def folder(self) -> str:
        return f"{IMAGES}/{self.digest.partition(':')[2]}"


class Kit(msgspec.Struct, frozen=True):
    """A small Python with our runner, and the guest that it starts."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9-]{1,100}\Z")]
    accelerator: str | None = None
    notes: list[str] = []  # for whoever has just had it built

    @property
    def folder(self) -> str:
        return f"{KITS}/{self.name}"


class System(msgspec.Struct, frozen=True):
    isolation: Isolation = Isolation.NAMESPACE
    reference: str | None = None
    image: ImageFacts | None = None
    kit: Kit | None = None
    start: Header | None = None  # the files that it begins with, if not the image's alone
    resumes: bool = False  # they are its own, from before it was stopped
    origin: str | None = None  # the same in words
    is_machine: bool = False

    @property
    def digest(self) -> str | None:
        return self.image.digest if self.image else None


class Name(msgspec.Struct, frozen=True):
    reference: str
    digest: str
    stamp: list[int]  # of a local image's file


def name_file(reference: str) -> str:
    return f"{NAMES}/{hashlib.sha256(reference.encode()).hexdigest()}"


def stamp_of(reference: str) -> list[int]:
    """With the caller's rights."""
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


def read(users: int, path: str) -> bytes:
    with Tree(users).open(path.encode(), os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
        return file.read(1 << 24)


def facts_of(users: int, digest: str) -> ImageFacts | None:
    try:
        return msgspec.json.decode(read(users, f"{IMAGES}/{digest.partition(':')[2]}/{FACTS}"), type=ImageFacts)
    except FileNotFoundError:
        return None


def known_as(users: int, reference: str, stamp: list[int]) -> ImageFacts | None:
    """What the reference named when it was fetched, unless its file has changed since."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        name = msgspec.json.decode(read(users, name_file(reference)), type=Name)
        return facts_of(users, name.digest) if name.stamp == stamp else None
    return None


def guest_memory(limit: int) -> int:
    """The rest of a sandbox's limit is for qemu or wasmtime itself."""
    return limit * 3 // 4 >> 24 << 24


def hold(stack: contextlib.ExitStack, users: int, folder: str) -> int:
    """Open one of a user's images or kits. Nothing removes it until `stack` closes."""
    try:
        fd = stack.enter_context(Tree(users).open(folder.encode(), os.O_DIRECTORY))
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(fd), os.lstat(folder, dir_fd=users)):
            raise FileNotFoundError
    except (FileNotFoundError, BlockingIOError):
        raise IntentcageError("the sandbox's image or guest has just been removed. Try again.") from None
    return fd
