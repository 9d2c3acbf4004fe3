"""The caller's side of an upload and of a download. A command wrote the archive, so nothing in it is trusted."""

import contextlib
import errno
import io
import os
import tarfile

from intentcage.client.embedded import StrPath
from intentcage.client.folders import FileKind, FileVersion, TooLarge, WorkspaceFolder, is_inside

_TYPES = {FileKind.FILE: tarfile.REGTYPE, FileKind.FOLDER: tarfile.DIRTYPE, FileKind.LINK: tarfile.SYMTYPE}
_KINDS = {type: kind for kind, type in _TYPES.items()}


def file_and_mode(local: StrPath, most: int) -> tuple[bytes, int]:
    with open(local, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size > most or len(data := file.read(most + 1)) > most:
            raise OSError(errno.EFBIG, f"it has more than {most} bytes", local)
        return data, status.st_mode & 0o777


def pack(local: StrPath, most: int) -> bytes:
    """Devices, FIFOs and sockets are left out."""
    unread: dict[bytes, str] = {}
    packed = io.BytesIO()
    with (
        contextlib.closing(WorkspaceFolder(os.fsencode(local), most)) as folder,
        tarfile.open(None, "w", packed) as tar,
    ):
        try:
            for path, entry in folder.read_all(folder.listing((), unread), unread):
                if entry.kind in _TYPES:
                    member = tarfile.TarInfo(os.fsdecode(path))
                    member.type, member.mode, member.mtime = _TYPES[entry.kind], entry.plain_mode, entry.mtime // 10**9
                    member.size = len(entry.content) if member.isfile() else 0
                    member.linkname = os.fsdecode(entry.content) if member.issym() else ""
                    tar.addfile(member, io.BytesIO(entry.content))
        except TooLarge:
            raise OSError(errno.EFBIG, f"an upload has at most {most} bytes and 100,000 entries", local) from None
    for path, cause in unread.items():
        raise OSError(errno.EIO, cause, os.path.join(local, os.fsdecode(path)))
    return packed.getvalue()


def unpack(packed: bytes, local: StrPath, most: int) -> None:
    """The archive's one entry at the top, `./NAME`, becomes `local`. A hard link becomes a copy."""
    above, name = os.path.split(os.fsencode(os.path.realpath(local)))
    with tarfile.open(None, "r:", io.BytesIO(packed)) as tar:
        files = {os.path.normpath(member.name): member for member in tar if member.type == tarfile.REGTYPE}
        members = [
            (each.name, files.get(os.path.normpath(each.linkname), each) if each.islnk() else each) for each in tar
        ]
        if sum(member.size for _, member in members) > most:
            raise OSError(errno.EFBIG, f"a download has at most {most} bytes", local)
        os.makedirs(above, exist_ok=True)
        with contextlib.closing(WorkspaceFolder(above, 0)) as folder:
            for named, member in members:
                path = b"/".join([name, *os.fsencode(named).removeprefix(b"./").split(b"/")[1:]])
                if member.type in _KINDS and is_inside(path):
                    source = tar.extractfile(member) if member.isfile() else None
                    content = source.read() if source else os.fsencode(member.linkname)
                    folder.write(
                        path, FileVersion(_KINDS[member.type], member.mode, content, int(member.mtime) * 10**9)
                    )
