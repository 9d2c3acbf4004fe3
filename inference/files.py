"""Tools that make, change, move and remove files."""

import re

from intentcage.inference import marks
from intentcage.inference.call import Lines, ParsedOptions, ProgramCall, Tool, options, table
from intentcage.inference.marks import STAR

_PATCHED = re.compile(r"(?:\+\+\+|---) ([^\t]+)")
_MOVED = re.compile(r"(?:rename from|rename to|copy to|diff --git a/\S+ b(?=/))[ /](.+)")
_APPLIED = re.compile(r"\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)")


def _operands(valued: str = "", *, follow: bool = True) -> Tool:
    return lambda call: call.write(*options(call.args, valued).operands, follow=follow)


def _outputs(names: str) -> Tool:
    return lambda call: call.write(*options(call.args, names).values(names))


def _tee(call: ProgramCall) -> Lines:
    call.write(*options(call.args).operands)
    return call.stdin


def _rm(call: ProgramCall) -> None:
    found = options(call.args)
    for word in found.operands:
        refused = marks.basename(word) in (".", "..")
        if not refused and (found.has("-r -R -d --recursive --dir") or not call.is_folder(word, follow=False)):
            call.write(word, follow=word.endswith("/"))


def _mkdir(call: ProgramCall) -> None:
    for word in options(call.args, "-m --mode").operands:
        if not call.is_folder(word.rstrip("/")):
            call.tree.needs.folders.add(call.path(word))
            call.write(word)


def _rmdir(call: ProgramCall) -> None:
    found = options(call.args)
    for word in found.operands:
        names = marks.names(word)
        call.write(names[0] if found.has("-p --parents") and names and word[0] != "/" else word, follow=False)


def _attributes(call: ProgramCall) -> None:
    """The first operand is a mode or an owner, and a mode may look like an option."""
    found = options(["=" if re.fullmatch("-[rwxXst]+", word) else word for word in call.args], "--reference")
    call.write(*found.operands[0 if found.has("--reference") else 1 :], follow=not found.has("-h"))


def _placed(call: ProgramCall, found: ParsedOptions, sources: list[str], target: str) -> list[str]:
    """Where sources land that are copied, moved or linked to a target."""
    into = found.has("-t --target-directory") or len(sources) > 1 or call.is_folder(target)
    if not into or found.has("-T --no-target-directory"):
        return [target]
    return [f"{target}/{word if found.has('--parents') else marks.basename(word)}" for word in sources]


def _transfer(call: ProgramCall) -> None:
    found = options(
        call.args, "-t --target-directory -S --suffix" + (" -m --mode -o -g" if call.name == "install" else "")
    )
    sources = list(found.operands)
    target = found.value("-t --target-directory")
    if call.name == "install" and found.has("-d --directory"):
        call.write(*sources)
        return
    if not target and len(sources) > 1:
        target = sources.pop()
    elif not target and call.name == "ln":
        target = "."
    if not target or not sources:
        return
    if call.name == "ln" and found.has("-n --no-dereference") and not call.is_folder(target, follow=False):
        placed = [target]
    else:
        placed = _placed(call, found, sources, target)
    call.write(*placed, follow=call.name == "cp")
    if found.has("-b --backup -S --suffix"):
        call.write(*(word + end for word in placed for end in (found.value("-S --suffix", "~"), f".~{STAR}~")))
    # A second name for a file is a way to change it, so a hard link needs the right to.
    linked = not found.has("-s --symbolic") if call.name in ("ln", "link") else found.has("-l --link")
    if call.name == "mv" or linked:
        call.write(*sources, follow=False)


def _rsync(call: ProgramCall) -> None:
    found = options(call.args, "-e -f --rsh --exclude --include --filter --files-from --exclude-from --log-file")
    call.write(*found.values("--log-file"))
    if len(found.operands) < 2 or found.has("-n --dry-run"):
        return
    *sources, target = found.operands
    if ":" not in target.partition("/")[0]:
        whole = found.has("-R --relative --files-from") or not call.is_folder(target.rstrip("/"))
        call.write(*(target if whole or s.endswith("/") else f"{target}/{marks.basename(s)}" for s in sources))
    if found.has("--remove-source-files"):
        call.write(*sources)


def _compressor(suffix: str, *, expands: bool = False) -> Tool:
    def tool(call: ProgramCall) -> None:
        found = options(call.args, "-S --suffix -T -o")
        if found.has("-c --stdout --to-stdout -l --list -t --test"):
            return
        ending = found.value("-S --suffix", suffix)
        call.write(*found.values("-o"))
        for word in found.operands:
            if call.is_folder(word):
                call.write(*([word] if found.has("-r --recursive") else []))
                continue
            if expands or found.has("-d --decompress"):
                made = re.sub(r"\.t[gbx]z2?$", ".tar", word).removesuffix(ending)
                call.write(made, *([word + ending] if made == word else []))
            else:
                call.write(word + ending)
            call.write(*([] if found.has("-k --keep") else [word]), follow=False)

    return tool


def _tar(call: ProgramCall) -> None:
    args = call.args
    if args and not args[0].startswith("-"):  # the old style: letters first, and then their values in order
        rest = iter(args[1:])
        args = [word for c in args[0][:32] for word in (["-" + c, next(rest, "")] if c in "fCTXb" else ["-" + c])]
        args += rest
    found = options(args, "-f --file -C --directory -T --files-from -X -b -I -g --exclude --transform")
    inside = call.within(*found.values("-C --directory"))
    if found.has("-x --extract --get"):
        if not found.has("-O --to-stdout"):
            renamed = found.has("--strip-components --transform --wildcards")
            inside.write(*(["."] if renamed else found.operands or ["."]))
    elif found.has("-c -r -u -A --create --append --update --delete --concatenate"):
        call.write(*found.values("-f --file -g"))
        if found.has("--remove-files"):
            inside.write(*found.operands, *(call.stdin if found.has("-T --files-from") else ()))


def _zip(call: ProgramCall) -> None:
    found = options(call.args, "-x -i -P -b")
    for archive in found.operands[:1]:
        named = archive if "." in marks.basename(archive) or archive == "-" else archive + ".zip"
        call.write(named, *([f"{marks.dirname(named)}/zi{STAR}"] if named != "-" else []))  # zip's temporary file
    if found.has("-m"):
        call.write(*found.operands[1:], *(call.stdin if found.has("-@") else ()))


def _unzip(call: ProgramCall) -> None:
    found = options(call.args, "-d -x -P")
    if not found.has("-l -t -p -c -v -Z"):
        call.write(found.value("-d", "."))


def _cpio(call: ProgramCall) -> None:
    found = options(call.args, "-O -F -I -H -D -R")
    if found.has("-p --pass-through"):
        call.write(*found.operands)
    elif found.has("-o --create"):
        call.write(*found.values("-O -F"))
    elif not found.has("-t --list"):
        call.write(found.value("-D", "."))


def _split(call: ProgramCall) -> None:
    found = options(call.args, "-a -b -C -l -n -t --lines --bytes --number --suffix-length --additional-suffix")
    call.write([*found.operands[1:], "x"][0] + STAR)


def _mktemp(call: ProgramCall) -> Lines:
    found = options(call.args, "-p --suffix")
    folder = found.value("-p --tmpdir", "." if found.operands and not found.has("-t --tmpdir") else "/tmp")
    name = re.sub("X{3,}", STAR, [*found.operands, "tmp.XXX"][0]) + found.value("--suffix")
    made = name if name.startswith("/") else f"{folder}/{name}"
    call.write(*([] if found.has("-u --dry-run") else [made]))
    return [made]


def _rename(call: ProgramCall) -> None:
    """The new names are an expression's to decide, so the files' folders are needed."""
    found = options(call.args)
    if not found.has("-n"):
        call.write(*(marks.dirname(word) for word in found.operands[1:] or call.stdin))


def patched(diff: Lines, strip: int) -> list[str]:
    """The files that a diff names, or the whole folder if there is none to read."""
    named = [match[1] for line in diff if (match := _PATCHED.match(line)) and match[1] != "/dev/null"]
    moved = [match[1] for line in diff if (match := _MOVED.match(line))]
    return ["/".join(name.split("/")[strip:]) for name in named] + moved or ["."]


def _patch(call: ProgramCall) -> None:
    found = options(call.args, "-p --strip -i --input -d --directory -o --output -r -F")
    if not found.has("--dry-run"):
        strip = found.value("-p --strip")
        files = found.values("-o --output") or found.operands[:1]
        files = files or patched(call.stdin, int(strip) if re.fullmatch("[0-9]{1,3}", strip) else -1)
        ends = ("", ".orig", ".rej")
        call.within(*found.values("-d --directory")).write(
            *(f + end for f in files for end in ends if f != "." or not end)
        )


TOOLS = table(
    {
        "touch": _operands("-d -r -t --date --reference"),
        "truncate": _operands("-s -r --size --reference"),
        "shred": _operands("-n -s --iterations --size"),
        "fallocate": _operands("-l -o --length --offset"),
        "mkfifo": _operands("-m --mode"),
        "sponge dos2unix unix2dos": _operands(),
        "mogrify": _operands("-resize -quality -format -rotate -crop"),
        "convert magick ffmpeg": lambda call: call.write(*call.args[1:][-1:]),
        "ar": lambda call: call.write(*(call.args[1:2] if set("".join(call.args[:1])) & set("rqd") else [])),
        "strip": _operands("-o -R -K"),
        "unlink": _operands(follow=False),
        "iconv pandoc tree": _outputs("-o --output"),
        "openssl": _outputs("-out -keyout"),
        "dd": lambda call: call.write(*(word[3:] for word in call.args if word.startswith("of="))),
        "sqlite3": lambda call: call.write(*options(call.args).operands[: "-readonly" not in call.args]),
        "csplit": lambda call: call.write(options(call.args, "-f --prefix -b -n").value("-f --prefix", "xx") + STAR),
        "apply_patch": lambda call: call.write(*_APPLIED.findall("\n".join(call.args or call.stdin))),
        "tee": _tee,
        "rm": _rm,
        "mkdir": _mkdir,
        "rmdir": _rmdir,
        "chmod chown chgrp": _attributes,
        "cp mv ln link install": _transfer,
        "rsync": _rsync,
        "gzip pigz": _compressor(".gz"),
        "gunzip": _compressor(".gz", expands=True),
        "compress": _compressor(".Z"),
        "uncompress": _compressor(".Z", expands=True),
        "bzip2": _compressor(".bz2"),
        "bunzip2": _compressor(".bz2", expands=True),
        "xz": _compressor(".xz"),
        "unxz": _compressor(".xz", expands=True),
        "zstd": _compressor(".zst"),
        "unzstd": _compressor(".zst", expands=True),
        "tar": _tar,
        "zip": _zip,
        "unzip": _unzip,
        "cpio": _cpio,
        "split": _split,
        "mktemp": _mktemp,
        "rename": _rename,
        "patch": _patch,
    }
)
