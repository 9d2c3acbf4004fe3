"""A snapshot as one tar archive: the folders 0, 1, ... are its layers, and `snapshot.json` comes last.

An archive may be anyone's. No link in it is followed, and it brings no device, no set-id file and no other owner.
"""

import io
import os
import re
import resource
import shutil
import stat
import tarfile
from collections.abc import Iterator

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import Tree, is_folder
from intentcage.daemon.stores.systems.machines import MOST_LAYERS
from intentcage.daemon.stores.systems.unprivileged import layers
from intentcage.kernel.files import own_path
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable

_HEADER = "snapshot.json"
_ATTRIBUTE = "SCHILY.xattr."
_LARGEST_HEADER = 1 << 16
_MOST_MEMORY = 1 << 30
_CHUNK = 1 << 20
_KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFSOCK: tarfile.FIFOTYPE,  # tar has none. It may be hiding a lower file, and its server is gone
}


def _add_layer(archive: tarfile.TarFile, layer: Tree, top: str) -> None:
    first_names: dict[int, str] = {}
    for path, status in {b"": os.fstat(layer.fd), **layers.entries(layer)}.items():
        member = tarfile.TarInfo(os.path.join(top, os.fsdecode(path)))
        member.type, member.mode = _KINDS[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
        member.mtime = status.st_mtime
        with layer.open(path) as pinned:
            attributes = {} if member.issym() else copies.attributes_of(pinned)
            attributes |= {layers.OPAQUE: b"y"} if is_folder(status) and layers.is_opaque(layer, path) else {}
            member.pax_headers = {_ATTRIBUTE + name: os.fsdecode(value) for name, value in attributes.items()}
            if member.issym():
                member.linkname = os.readlink("", dir_fd=pinned)
            elif member.isreg() and first_names.setdefault(status.st_ino, member.name) != member.name:
                member.type, member.linkname = tarfile.LNKTYPE, first_names[status.st_ino]
            if member.isreg():
                member.size = status.st_size
                with open(own_path(pinned), "rb") as file:
                    archive.addfile(member, file)
            else:
                archive.addfile(member)


def export(folder: int, target: int, paths: list[bytes], header: bytes) -> bool:
    with open(target, "wb") as file, tarfile.open(fileobj=file, mode="w|", bufsize=_CHUNK) as archive:
        for number, path in enumerate(paths):
            with Tree(folder).open(path) as layer:
                _add_layer(archive, Tree(layer), str(number))
        (member := tarfile.TarInfo(_HEADER)).size = len(header)
        archive.addfile(member, io.BytesIO(header))
    return True


def _plain(name: str) -> tuple[int, bytes]:
    """The layer's number, and the path."""
    top, *names = name.split("/")
    if not re.fullmatch(r"0|[1-9][0-9]?", top) or int(top) >= MOST_LAYERS or {"", ".", ".."} & set(names):
        raise ValueError("it is no path in a layer")
    return int(top), os.fsencode(name)


def _make(archive: tarfile.TarFile, member: tarfile.TarInfo, work: Tree, path: bytes) -> None:
    name = os.path.basename(path)
    with work.folder_of(path) as folder:
        if member.isreg() and (content := archive.extractfile(member)):
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
                shutil.copyfileobj(content, file, _CHUNK)
        elif member.isdir():
            os.mkdir(name, 0o700, dir_fd=folder)
        elif member.issym():
            os.symlink(member.linkname, name, dir_fd=folder)
        elif member.islnk() and _plain(member.linkname)[0] == _plain(member.name)[0]:
            with work.folder_of(first := os.fsencode(member.linkname)) as other:
                os.link(os.path.basename(first), name, src_dir_fd=other, dst_dir_fd=folder, follow_symlinks=False)
        elif member.ischr() and not (member.devmajor or member.devminor):
            layers.add_whiteout(folder, name)
        elif member.isfifo():
            os.mkfifo(name, 0o600, dir_fd=folder)
        else:
            raise ValueError("a snapshot has no such kind of file")


def _set_metadata(member: tarfile.TarInfo, work: Tree, path: bytes) -> None:
    given = {key.removeprefix(_ATTRIBUTE): value for key, value in member.pax_headers.items() if _ATTRIBUTE in key}
    with work.open(path) as pinned:
        for name, value in given.items() if member.isreg() or member.isdir() else ():
            if name == layers.OPAQUE or (name.startswith("user.") and not name.startswith("user.overlay.")):
                os.setxattr(own_path(pinned), name, os.fsencode(value))
        if not member.issym():
            os.chmod(
                own_path(pinned), stat.S_IMODE(copies.safe_mode(stat.S_IFDIR * member.isdir() | member.mode & 0o7777))
            )
        os.utime(own_path(pinned), (member.mtime, member.mtime))


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for _ in range(layers.MOST_ENTRIES):
        archive.members.clear()  # type: ignore[attr-defined]
        if (member := archive.next()) is None:
            raise ValueError(f"it ends before its {_HEADER}")
        yield member
    raise ValueError(f"it has more than {layers.MOST_ENTRIES} files")


def take_in(folder: int, source: int, path: bytes, room: int, most: int) -> tuple[bytes, list[int]]:
    """Unpacks into the folder at `path`. Returns the header, and each layer's size."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    sizes: list[int] = []
    folders: list[tarfile.TarInfo] = []
    at = ""
    try:
        with (
            Tree(folder).open(path) as top,
            open(source, "rb") as file,
            tarfile.open(fileobj=file, mode="r|") as archive,
        ):
            for member in _members(archive):
                at = f" at {printable(member.name[:200])}"
                if member.name == _HEADER and member.isreg() and (header := archive.extractfile(member)):
                    for each in folders:
                        _set_metadata(each, Tree(top), os.fsencode(each.name))
                    return header.read(_LARGEST_HEADER), sizes
                number, inner = _plain(member.name)
                if member.size < 0 or ("/" not in member.name and not (member.isdir() and number == len(sizes))):
                    raise ValueError("it is not the next layer's folder")
                sizes += [] if "/" in member.name else [0]
                sizes[number] += max(member.size, layers.BLOCK)
                layers.require_room(sum(sizes), room, most)
                _make(archive, member, Tree(top), inner)
                if member.isdir():
                    folders.append(member)
                elif not member.islnk():
                    _set_metadata(member, Tree(top), inner)
                at = ""
    except (tarfile.TarError, OSError, ValueError, IndexError, OverflowError, MemoryError, RecursionError) as problem:
        cause = problem.strerror if isinstance(problem, OSError) else str(problem)[:200]
        raise IntentcageError(f"cannot import the archive{at}: {printable(cause or 'it is too large')}") from None
    raise AssertionError("the members end with an error")
