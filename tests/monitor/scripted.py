"""Takes the daemon's place under a real monitor. It runs each line that the test sends, and answers in JSON."""

import json
import os
import socket
import sys

import msgspec

from intentcage.daemon.host import Monitored
from intentcage.kernel import channel, credentials, namespaces
from intentcage.monitor import requests

monitor = Monitored(int(sys.argv[1]))
link = monitor._link


def ask(request, *fds):
    """The descriptor of the answer."""
    return next(iter(monitor.ask(request, fds)[1]), None)


def raw(packet, *fds):
    link.sendmsg([packet], channel.control_for(fds))
    return msgspec.msgpack.decode(link.recv(1 << 16)).get("refusal")


def accept():
    answer, (connection,) = monitor.ask(requests.Accept())
    os.close(connection)
    return answer.ticket


def read(path, folder=None):
    with open(os.open(path, os.O_RDONLY, dir_fd=folder)) as file:
        return file.read()


def read_in_view(ticket, path, uid=0):
    with namespaces.visiting(ask(requests.View(ticket))), credentials.acting_as(uid, uid, []):
        return read(path)


names = {**vars(requests), **globals(), "socket": socket}
for line in sys.stdin:
    try:
        said = {"value": eval(json.loads(line), names)}
    except OSError as problem:
        said = {"error": problem.strerror}
    print(json.dumps(said, default=repr), flush=True)
