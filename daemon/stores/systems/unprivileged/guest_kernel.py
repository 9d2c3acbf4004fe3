"""Takes a guest's kernel and its few modules out of the distribution's package, which is never installed."""

import glob
import lzma
import os
import re
import struct
import subprocess
import tarfile
from collections.abc import Mapping

from intentcage.daemon.stores.systems.unprivileged.steps import Failed, Steps, program, started

VARIABLE = "INTENTCAGE_KERNEL"

_NEWEST = "linux-image-amd64", "linux-image-virtual"  # Debian's, and Ubuntu's. Debian's for clouds lacks 9p
_MODULES = re.compile(
    r"(?:virtio(?:_ring|_mmio|_console|_net)?|(?:net_)?failover|dimlib|netfs|fscache|9p|9pnet(?:_virtio)?)\.ko(?:\.\w+)?"
)


def _dependencies(steps: Steps, package: str) -> list[str]:
    try:
        listing = steps.run("looking for the kernel's package", [program("apt-cache", "apt"), "depends", package])
    except Failed:
        return []
    return re.findall(r"Depends: (linux-(?:image|modules)-\d\S+)", listing.decode(errors="replace"))


def newest(steps: Steps) -> str:
    for package in _NEWEST:
        for name in _dependencies(steps, package):
            return name
    raise Failed(f"apt knows no package {_NEWEST[0]}. Run apt-get update, or name a kernel's .deb in {VARIABLE}")


def download(steps: Steps, folder: str, environ: Mapping[str, str]) -> list[str]:
    names = [name := newest(steps), *_dependencies(steps, name)]
    apt = program("apt-get", "apt"), "download", "-qq", "-o", "APT::Sandbox::User=root", *names
    step = f"fetching {names[0]}"
    listing = steps.run(step, [*apt, "--print-uris"], env=environ, cwd=folder)
    total = sum(map(int, re.findall(rb"\.deb (\d+) ", listing)))

    def fetched() -> int:
        return sum(entry.stat().st_size for entry in os.scandir(folder))

    steps.run(step, apt, fetched, total, env=environ, cwd=folder)
    return glob.glob(f"{folder}/*.deb")


def _as_elf(image: bytes) -> bytes:
    """An emulated processor takes seconds to unpack it. See the kernel's Documentation/arch/x86/boot.rst."""
    offset, size = struct.unpack_from("<II", image, 0x248)
    payload = image[(image[0x1F1] + 1) * 512 + offset :][:size]
    return lzma.LZMADecompressor().decompress(payload) if payload.startswith(b"\xfd7zXZ") else image


def unpack(steps: Steps, packages: list[str]) -> tuple[bytes, dict[str, bytes]]:
    """The kernel, and the modules by their files' names."""
    kernel = b""
    modules = {}
    for package in packages:
        argv = [program("dpkg-deb", "dpkg"), "--fsys-tarfile", package]
        try:
            with (
                started(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process,
                tarfile.open(fileobj=process.stdout, mode="r|", bufsize=1 << 16) as archive,
            ):
                for number, member in enumerate(archive):
                    if number % 256 == 0:
                        steps.tell("unpacking the guest's kernel", member.offset)
                    name = os.path.basename(member.name)
                    wanted = member.isfile() and (name.startswith("vmlinuz") or _MODULES.fullmatch(name))
                    if wanted and (file := archive.extractfile(member)):
                        modules[name] = file.read()
                        kernel = modules.pop(name) if name.startswith("vmlinuz") else kernel
        except tarfile.TarError:
            raise Failed(f"{package} is not a Debian package") from None
    if not kernel or not any(name.startswith("9p.") for name in modules):
        raise Failed(f"{' and '.join(packages)} has no kernel with the module 9p")
    return _as_elf(kernel), modules
