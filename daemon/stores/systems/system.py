"""What the jobs tell the daemon of an image or a kit, and how a sandbox holds one."""

import contextlib
import fcntl
import os
from typing import Annotated

import msgspec

from intentcage.daemon.files.tree import Tree
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Isolation

IMAGES = "images"
KITS = "kits"
ROOTFS = b"rootfs"

KVM = "kvm"
EMULATION = "tcg"


class ImageFacts(msgspec.Struct, frozen=True):
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    env: dict[str, str]
    size: int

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

    @property
    def digest(self) -> str | None:
        return self.image.digest if self.image else None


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
