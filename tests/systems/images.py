"""Images that the tests build from this machine's own programs, and a registry for them on loopback."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import re
import socket
import subprocess
import tarfile
from pathlib import Path

from tests.support import PYTHON, ROOT, eventually

MEDIA = "application/vnd.oci.image"


def layer(*entries):
    """Each is a name with its bytes, or with keywords of TarInfo."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content, *more in entries:
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            member.size = len(content or b"")
            for key, value in (more[0] if more else {}).items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(content) if content else None)
    return packed.getvalue()


def folder(name):
    return name, None, {"type": tarfile.DIRTYPE}


def link(name, target):
    return name, None, {"type": tarfile.SYMTYPE, "linkname": str(target)}


@functools.cache
def system():
    """busybox, and a Python with pip."""
    library = subprocess.check_output(
        [PYTHON, "-c", "import os; print(os.path.dirname(os.__file__))"], text=True
    ).strip()
    extensions = [entry.path for entry in os.scandir(f"{library}/lib-dynload")]
    needed = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", PYTHON, *extensions], text=True)))
    tools = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    own = [folder(name) for name in ("usr/bin", "usr/local/bin", "etc", "opt", "srv", "home", "root", "var/lib", "tmp")]
    own += [link(name, f"usr/{name}") for name in ("bin", "lib", "lib64")]
    own += [link(f"usr/bin/{name}", "busybox") for name in tools if name != "busybox"]
    own += [("etc/issue", b"made by the tests\n"), link("etc/resolv.conf", "../run/resolv.conf")]
    left_out = re.compile(r"/(?:test|idlelib|tkinter|lib2to3|config-[^/]*|EXTERNALLY-MANAGED|sitecustomize.py)$")
    with tarfile.open(fileobj=(packed := io.BytesIO(layer(*own))), mode="a", dereference=True) as archive:
        for path in ("/usr/bin/busybox", PYTHON, *needed):
            archive.add(path, "usr/" + path.removeprefix("/usr").lstrip("/"))
        archive.add(library, filter=lambda member: None if left_out.search(member.name) else member)
        (pip,) = (entry.path for entry in os.scandir("/usr/share/python-wheels") if entry.name.startswith("pip-"))
        archive.add(pip, "opt/pip.whl")
    return packed.getvalue()


def small():
    """busybox alone."""
    with open("/bin/busybox", "rb") as file:
        return layer(
            ("bin/busybox", file.read()), *(link(f"bin/{name}", "busybox") for name in ("sh", "cat", "ls", "env"))
        )


def build(
    target, *layers, env=("PATH=/usr/local/bin:/usr/bin:/bin",), architecture="amd64", compress=False, **settings
):
    """Writes an OCI folder. Returns its reference."""
    os.makedirs(target / "blobs/sha256", exist_ok=True)

    def blob(kind, content):
        digits = hashlib.sha256(content).hexdigest()
        (target / "blobs/sha256" / digits).write_bytes(content)
        return {"mediaType": f"{MEDIA}.{kind}", "digest": f"sha256:{digits}", "size": len(content)}

    plain = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in layers]
    config = {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": list(env), **settings},
        "rootfs": {"type": "layers", "diff_ids": plain},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1 if compress else 0, mtime=0)) for each in layers],
    }
    named = blob("manifest.v1+json", json.dumps(manifest).encode()) | {
        "annotations": {"org.opencontainers.image.ref.name": "one"}
    }
    (target / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [named]}))
    (target / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{target}:one"


def copy(source, target, *options):
    subprocess.run(["skopeo", "copy", "--quiet", "--dest-tls-verify=false", *options, source, target], check=True)


@contextlib.contextmanager
def registry(top):
    """Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(top / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (top / "registry.yml").write_text(json.dumps(settings))
    program = ROOT / ".tools/registry/usr/bin/docker-registry"
    with subprocess.Popen(
        [program, "serve", top / "registry.yml"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:

        def listens():
            with socket.socket() as dialled:
                return dialled.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def programs(*paths):
    """Of this machine's, each in /usr/bin with its libraries."""
    needed = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *paths], text=True))
    return layer(
        *(("usr/" + path.removeprefix("/usr").lstrip("/"), Path(path).read_bytes()) for path in {*paths, *needed})
    )


def task(target, *more, **settings):
    own = layer(
        ("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1235::/home/app:/bin/sh\n"),
        ("etc/group", b"root:x:0:\napp:x:1235:\n"),
        folder("home/app"),
        ("testbed/add.py", b"def add(a, b):\n    return a - b\n", {"mode": 0o644}),
        ("testbed/check.py", b"from add import add\nassert add(2, 2) == 4\n", {"mode": 0o644}),
    )
    return build(target, system(), own, *more, **{"WorkingDir": "/testbed", **settings})


def debian(target):
    return build(target, (ROOT / ".tools/debian.tar").read_bytes(), env=["PATH=/usr/sbin:/usr/bin:/sbin:/bin"])
