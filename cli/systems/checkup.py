"""What `intentcage doctor` says of images and of the kinds of isolation. None is needed for a plain sandbox."""

import os
from collections.abc import Callable, Iterator

from intentcage.daemon.linux.probes.checkup import Finding, Health
from intentcage.daemon.stores.systems.unprivileged import guest_kernel, steps, vm, wasm
from intentcage.protocol.errors import IntentcageError


def _images() -> str:
    for name in ("skopeo", "umoci"):
        steps.program(name, "skopeo umoci")
    return "skopeo and umoci are installed"


def _vm() -> str:
    vm.qemu()
    if named := os.environ.get(guest_kernel.VARIABLE):
        if missing := [path for path in named.split(":") if not os.path.isfile(path)]:
            raise IntentcageError(f"{guest_kernel.VARIABLE} names {missing[0]}, which is no file")
        package = os.path.basename(named)
    else:
        with open(os.devnull, "wb") as nowhere:
            package = guest_kernel.newest(steps.Steps(nowhere.fileno()))
    how = "on KVM if it boots there, or else" if vm.may_use_kvm() else "without /dev/kvm, and so"
    return f"the guest is built from {package} on first use. It runs {how} under software emulation"


def _wasm() -> str:
    wasm.require()
    return "wasmtime and componentize-py are installed"


_CHECKS: dict[str, Callable[[], str]] = {"--image": _images, "--isolation vm": _vm, "--isolation wasm": _wasm}


def findings() -> Iterator[tuple[str, Finding]]:
    for name, check in _CHECKS.items():
        try:
            yield name, Finding(Health.OK, check())
        except IntentcageError as problem:
            yield name, Finding(Health.SKIP, str(problem))
