"""qemu's command line and its monitor. They are the same when a snapshot is taken and when it is restored."""

import json
import socket
from collections.abc import Sequence
from typing import Any

LIVE, CACHED = "live", "cached"
"""Two ways to the same tree, since how much a guest caches is chosen for each mount."""


def command_line(machine: dict[str, Any], tree: str, memory: str, link: int, monitor: int) -> list[str]:
    words = f"""-accel {machine["accelerator"]} -cpu {machine["processor"]} -smp {machine["processors"]}
        -M microvm,rtc=on,memory-backend=ram -m {machine["memory"]}B
        -object memory-backend-file,id=ram,size={machine["memory"]},mem-path={memory},share=on
        -nodefaults -no-user-config -display none -no-reboot -serial stdio
        -netdev user,id=net,ipv6=off -device virtio-net-device,netdev=net
        -device virtio-serial-device -chardev socket,id=link,fd={link} -device virtserialport,chardev=link,nr=1
        -chardev socket,id=monitor,fd={monitor} -mon monitor,mode=control"""
    for tag in (LIVE, CACHED):
        words += f" -fsdev local,id={tag},path={tree},security_model=none,multidevs=remap"
        words += f" -device virtio-9p-device,fsdev={tag},mount_tag={tag}"
    return [machine["qemu"], *words.split()]


class Monitor:
    """Raises EOFError when qemu has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self.call("qmp_capabilities")
        # The guest's memory travels as a file, so that the snapshot has only its devices.
        self.call("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])

    def call(self, name: str, fds: Sequence[int] = (), **arguments: object) -> Any:
        try:
            socket.send_fds(self._connection, [json.dumps({"execute": name, "arguments": arguments}).encode()], fds)
            for reply in map(json.loads, self._lines):
                if "error" in reply:
                    raise EOFError(reply["error"]["desc"])
                if "return" in reply:
                    return reply["return"]
        except ConnectionError:
            pass
        raise EOFError
