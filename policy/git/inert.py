"""Which changes of a repository's config make the host's git neither run a program nor send work elsewhere.

The lists name what is allowed. Every other key, known or not, needs `configure`.
"""

import collections
import re
from collections.abc import Collection

from intentcage.policy.git import config
from intentcage.policy.git.config import Setting
from intentcage.policy.git.logins import without_login

_INERT = """
    core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.symlinks core.ignorecase
    core.precomposeunicode core.autocrlf core.eol core.safecrlf core.quotepath core.whitespace core.abbrev
    core.sparsecheckout core.sparsecheckoutcone core.untrackedcache core.longpaths core.compression index.sparse
    extensions.worktreeconfig extensions.relativeworktrees extensions.partialclone
    user.name user.email user.useconfigonly init.defaultbranch advice.detachedhead color.ui commit.verbose
    pull.rebase pull.ff fetch.prune merge.ff merge.conflictstyle rebase.autostash rebase.autosquash rerere.enabled
    push.default push.autosetupremote diff.renames gc.auto maintenance.auto receive.denynonfastforwards
    branch.autosetupmerge branch.autosetuprebase branch.*.merge branch.*.rebase branch.*.description
    branch.*.vscode-merge-base branch.*.gh-merge-base
    remote.*.fetch remote.*.tagopt remote.*.prune remote.*.promisor remote.*.partialclonefilter
    remote.*.followremotehead submodule.active submodule.*.active submodule.*.branch
    lfs.repositoryformatversion lfs.*.access lfs.*.locksverify
""".split()  # noqa: SIM905
_ONLY_WITH = {
    "submodule.*.update": rb"checkout|rebase|merge|none",
    "core.fsmonitor": rb"true|false",
}
# With another format, git would read the files that have passed their checks as something else.
_FORMATS = {"extensions.objectformat": (b"sha1", b"sha256"), "extensions.refstorage": (b"files", b"reftable")}
_ONLY_IF_NEW = ("core.worktree", "remote.*.mirror")
_UPSTREAMS = ("branch.*.remote", "branch.*.pushremote")
# Not `helper::address`, nor a scheme for which git would run git-remote-SCHEME.
_PLAIN_URL = re.compile(rb"(?!-)(?:(?:https?|ssh|git|file)://[^\s-]\S*|(?!.*(?:::|://))[^\n]+)")
_ADDED = b"# A sandbox added this remote. Delete this line to let pull and push reach it: %s\n"
_ADDED_LINE = re.compile(b"(?m)^" + re.escape(_ADDED[:-3]) + b"(.*)\n")


def added_remotes(text: bytes) -> set[bytes]:
    return set(_ADDED_LINE.findall(text))


def _remotes(settings: list[Setting]) -> dict[bytes, bytes]:
    return {
        each.subsection or b"": without_login(each.value or b"") for each in settings if each.kind == "remote.*.url"
    }


def _is_inert(setting: Setting, upstreams: Collection[bytes]) -> bool:
    value = setting.value or b""
    if setting.kind in _ONLY_WITH:
        return bool(re.fullmatch(_ONLY_WITH[setting.kind], value))
    return value in upstreams if setting.kind in _UPSTREAMS else setting.kind in _INERT


def _ends_signing(setting: Setting) -> bool:
    """Tests do that in the repositories that they make. In the user's, later commits would go unsigned."""
    return setting.kind in ("commit.gpgsign", "tag.gpgsign") and setting.value == b"false"


def objection(old: bytes, new: bytes, *, is_new: bool) -> str | None:
    """What stands against replacing `old` with `new`. `is_new`: the sandbox has made this repository itself."""
    try:
        before, after = ([each for each in config.settings(text) if each.name] for text in (old, new))
    except ValueError as problem:
        return f"it cannot be checked, since {problem}"
    known = _remotes(before)
    # The host's next `git push` goes to the upstream.
    upstreams = {
        b".",
        *(_remotes(after) if is_new else (n for n, url in known.items() if url not in added_remotes(old))),
    }

    def may_come(setting: Setting) -> bool:
        if setting.kind in ("remote.*.url", "submodule.*.url"):
            fresh = is_new or setting.section == b"submodule" or setting.subsection not in known
            return fresh and bool(_PLAIN_URL.fullmatch(setting.value or b""))
        if setting.kind in _FORMATS:
            return is_new and setting.value in _FORMATS[setting.kind]
        return _is_inert(setting, upstreams) or (is_new and (setting.kind in _ONLY_IF_NEW or _ends_signing(setting)))

    def may_go(setting: Setting) -> bool:
        added = setting.kind == "remote.*.url" and without_login(setting.value or b"") in added_remotes(old)
        return is_new or added or setting.kind in (*_INERT, *_UPSTREAMS, "submodule.*.url", "submodule.*.update")

    def lines(settings: list[Setting]) -> collections.Counter[tuple[bytes, bytes | None]]:
        return collections.Counter((each.key, each.value) for each in settings)

    came = lines(after) - lines(before)
    went = lines(before) - lines(after)
    against = [each for each in after if (each.key, each.value) in came and not may_come(each)]
    against += [each for each in before if (each.key, each.value) in went and not may_go(each)]
    if against:
        key = without_login(against[0].key).decode(errors="replace")[:80]
        return f"{key} could make git run a program, or send work elsewhere"
    # The last value of a key counts, so those that stay must keep their order.
    staying = [
        [(each.key, each.value) for each in some if not may_go(each) and (each.key, each.value) not in came]
        for some in (before, after)
    ]
    return None if staying[0] == staying[1] else "it changes the order of its settings"


def with_added_remotes(old: bytes, new: bytes, vouched_for: bool) -> bytes:
    """Its first lines name the remotes that a sandbox added, unless the user has `vouched_for` the new ones."""
    before, after = (
        {without_login(each.value or b"") for each in config.readable(text) if each.kind == "remote.*.url"}
        for text in (old, new)
    )
    added = after & added_remotes(old) | (set() if vouched_for else after - before)
    rest = _ADDED_LINE.sub(b"", new)
    rest = rest.removeprefix(b"\xef\xbb\xbf") if added else rest
    return b"".join(_ADDED % url for url in sorted(added) if b"\n" not in url) + rest
