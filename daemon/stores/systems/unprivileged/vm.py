"""Builds the kit for a microVM: boots a guest once, on KVM if that works, and keeps a snapshot of it."""

import contextlib
import glob
import json
import os
import select
import socket
import stat
import time
from collections.abc import Iterator, Mapping
from typing import Any

from intentcage.daemon.stores.systems.system import EMULATION, KVM, Kit
from intentcage.daemon.stores.systems.unprivileged import guest_kernel, kits, shelf
from intentcage.daemon.stores.systems.unprivileged.steps import Failed, Steps, last_words, program, scratch, started
from intentcage.inside.vm import machine
from intentcage.kernel import calls
from intentcage.kernel.inodes import memfd_create
from intentcage.protocol.errors import IntentcageError

_SECONDS = {KVM: 10, EMULATION: 300}  # for a boot
_PAGES = 1 << 16
_OPTIONS = "console=ttyS0 quiet panic=-1 reboot=t pci=off cryptomgr.notests rdinit=/python/bin/python"
# Under load an emulated guest cannot measure its clock, and hangs.
_WHEN_EMULATED = "tsc=reliable no_timer_check mitigations=off tsc_early_khz={khz}"
_INIT = "LD_LIBRARY_PATH=/python/lib -- -I -S -B -Xutf8 /init.py"
_NOTES = {
    KVM: "microVMs run on KVM.",
    EMULATION: "microVMs run under software emulation, which is many times slower than KVM: {}",
}


def qemu() -> str:
    if calls.NAME != "x86_64":
        raise IntentcageError("the isolation vm needs an x86-64 machine")
    return program("qemu-system-x86_64", "qemu-system-x86")


def _archive(files: Mapping[str, bytes]) -> Iterator[bytes]:
    """In cpio's "newc" format, which is what the kernel unpacks."""
    folders = {"/".join(path.split("/")[:depth]) for path in files for depth in range(1, path.count("/") + 1)}
    for number, path in enumerate([*sorted(folders), *files, "TRAILER!!!"], 1):
        content = files.get(path, b"")
        mode = (stat.S_IFDIR if path in folders else stat.S_IFREG) | 0o755
        fields = number, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name := os.fsencode(path)) + 1, 0
        head = b"070701" + b"".join(b"%08x" % field for field in fields) + name + b"\0"
        yield from (head, bytes(-len(head) % 4), content, bytes(-len(content) % 4))


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write_initramfs(work: str, loader: str, modules: Mapping[str, bytes], target: str) -> None:
    ours = [path for path in glob.glob("python/**", root_dir=work, recursive=True) if os.path.isfile(f"{work}/{path}")]
    files = {path: _content(f"{work}/{path}") for path in ours}
    files |= {f"modules/{name}": content for name, content in modules.items()}
    files |= {loader[1:]: _content(loader), "init.py": b"from intentcage.inside.vm.guest import main\nmain()\n"}
    with open(target, "wb") as file:
        file.writelines(_archive(files))


def _kilohertz() -> int:
    with open("/proc/cpuinfo") as file:
        return next((round(float(line.split(":")[1]) * 1000) for line in file if line.startswith("cpu MHz")), 2_000_000)


def _keep_memory(memory: int, size: int, target: str) -> list[list[int]]:
    """Without its empty pages. Returns where each stretch of the rest belongs, and its length."""
    extents: list[list[int]] = []
    offset = 0
    with open(target, "wb") as file, contextlib.suppress(OSError):  # ENXIO: no data is left
        while (offset := os.lseek(memory, offset, os.SEEK_DATA) // _PAGES * _PAGES) < size:
            if (pages := os.pread(memory, _PAGES, offset)) != bytes(_PAGES):
                file.write(pages)
                if not extents or sum(extents[-1]) != offset:
                    extents.append([offset, 0])
                extents[-1][1] += _PAGES
            offset += _PAGES
    if os.path.getsize(target) != sum(length for _, length in extents) or not extents:
        raise Failed("the guest's memory could not be written. The disk may be full")
    return extents


def _snapshot(steps: Steps, work: str, folder: str, described: dict[str, Any]) -> None:
    accelerator = described["accelerator"]
    options = f"{_OPTIONS} {_WHEN_EMULATED.format(khz=_kilohertz()) if accelerator == EMULATION else ''} {_INIT}"
    with contextlib.ExitStack() as stack:
        link, its_link, monitor, its_monitor = map(stack.enter_context, (*socket.socketpair(), *socket.socketpair()))
        said, memory = (stack.enter_context(open(memfd_create(name), "w+b")) for name in (b"said", b"guest"))
        memory.truncate(described["memory"])
        fds = memory.fileno(), its_link.fileno(), its_monitor.fileno()
        argv = machine.command_line(described, "empty", f"/proc/self/fd/{fds[0]}", *fds[1:])
        argv += ["-kernel", "kernel", "-initrd", "initramfs", "-append", options]
        process = stack.enter_context(started(argv, cwd=folder, pass_fds=fds, stdout=said, stderr=said))
        its_link.close()
        its_monitor.close()
        deadline = time.monotonic() + _SECONDS[accelerator]
        step = "trying KVM" if accelerator == KVM else "booting the guest once"
        steps.until(step, lambda: bool(select.select([link], [], [], 0)[0]) or time.monotonic() > deadline)
        try:
            if not select.select([link], [], [], 0)[0] or not link.recv(64):
                raise EOFError
            control = machine.Monitor(monitor)
            with open(f"{work}/state", "wb") as state:
                control.call("getfd", [state.fileno()], fdname="state")
            control.call("migrate", uri="fd:state")
            steps.until(step, lambda: control.call("query-migrate")["status"] in ("completed", "failed"))
            if control.call("query-migrate")["status"] == "failed":
                raise EOFError
        except (EOFError, ConnectionError) as problem:
            late = process.poll() is None and time.monotonic() > deadline
            cause = f"it was not up after {_SECONDS[accelerator]} seconds" if late else str(problem) or last_words(said)
            raise Failed(f"the guest did not boot: {cause}") from None
        described["extents"] = _keep_memory(memory.fileno(), described["memory"], f"{work}/memory")
    with open(f"{work}/machine.json", "w") as file:
        json.dump(described, file)


def _build(
    steps: Steps, work: str, memory: int, cpus: int, kernel: str | None, wanted: str | None, environ: Mapping[str, str]
) -> Kit:
    loader = kits.add_python(steps, work, "intentcage.inside.vm.runner", "intentcage.inside.vm.guest")
    with scratch() as folder:
        image, modules = guest_kernel.unpack(
            steps, kernel.split(":") if kernel else guest_kernel.download(steps, folder, environ)
        )
        with open(f"{folder}/kernel", "wb") as file:
            file.write(image)
        _write_initramfs(work, loader, modules, f"{folder}/initramfs")
        os.mkdir(f"{folder}/empty")
        described = {"qemu": qemu(), "memory": memory}
        why_not = "INTENTCAGE_ACCELERATOR says so" if wanted else "you may not use /dev/kvm"
        if wanted == KVM or (not wanted and may_use_kvm()):
            processors = min(cpus, len(os.sched_getaffinity(0)))
            try:
                _snapshot(
                    steps, work, folder, described | {"accelerator": KVM, "processor": "host", "processors": processors}
                )
                return Kit("vm", KVM, [_NOTES[KVM]])
            except Failed as problem:
                if wanted:
                    raise
                why_not = f"on KVM, {problem}"
        _snapshot(
            steps,
            work,
            folder,
            described | {"accelerator": EMULATION, "processor": "Nehalem-v1,+rdrand", "processors": 1},
        )
    return Kit("vm", EMULATION, [_NOTES[EMULATION].format(why_not)])


def may_use_kvm() -> bool:
    return os.access("/dev/kvm", os.R_OK | os.W_OK, effective_ids=True)


def obtain(
    folder: int, pipe: int, memory: int, cpus: int, kernel: str | None, wanted: str | None, environ: Mapping[str, str]
) -> Kit:
    if wanted not in (None, KVM, EMULATION):
        raise IntentcageError(f"INTENTCAGE_ACCELERATOR is {KVM} or {EMULATION}")
    if kernel and not all(map(os.path.isabs, kernel.split(":"))):
        raise IntentcageError(f"{guest_kernel.VARIABLE} must be the absolute path of a kernel's .deb")
    sources = [qemu(), *(kernel.split(":") if kernel else ())]
    shelf.enter(folder)
    steps = Steps(pipe)
    choices = memory, cpus, wanted, may_use_kvm()
    return kits.obtain(
        steps, "vm", choices, sources, lambda work: _build(steps, work, memory, cpus, kernel, wanted, environ)
    )
