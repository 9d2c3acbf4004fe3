"""Reads rules and looks at a workspace in this process, as a daemon and its job would."""

import contextlib
import os
import pwd

from intentcage.client import toolchain
from intentcage.daemon import rules_file
from intentcage.daemon.files.findings import Findings
from intentcage.daemon.git import gitdir
from intentcage.daemon.survey import survey
from intentcage.kernel.files import links_and_end
from intentcage.policy.oversight import Person
from intentcage.policy.places import Places
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError

read = rules_file.read


def person(uid: int) -> Person:
    """With the groups that the user has on this machine."""
    gids = {os.getegid(), *os.getgroups()} if uid == os.geteuid() else set()
    with contextlib.suppress(KeyError, OverflowError):
        entry = pwd.getpwuid(uid)
        gids = gids or set(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Person(uid, frozenset(gids))


def chosen(rulebook: Rulebook, uid: int) -> Rules:
    try:
        return rulebook.for_caller(person(uid))
    except ValueError as problem:
        raise IntentcageError(str(problem)) from None


def home_of(uid: int) -> bytes:
    try:
        return os.path.realpath(os.fsencode(pwd.getpwuid(uid).pw_dir))
    except (KeyError, OverflowError):
        return b"/nonexistent"


def surveyed(rulebook: Rulebook, rules: Rules, workspace: bytes, home: bytes) -> Places:
    """All that the forbids depend on."""
    own_configs = list(map(os.fsencode, toolchain.home_and_git_configs(os.environ)[1]))
    try:
        found = survey(None, workspace, lambda: rules, home, own_configs)
    except OSError:  # a log can name one that is gone
        found = Findings(gitdir.discover(workspace), ())
    secrets = [each.file for rule in rules.intents.values() for each in rule.reach.credentials if each.file]
    own_files = tuple(each for path in (*rulebook.files, *secrets) for each in links_and_end(os.fsencode(path)))
    return found.added_to(Places(workspace, home, own_files=own_files))
