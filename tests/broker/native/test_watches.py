"""What the guards watch is what the native loop leaves to Python, and is all that their checks would act on."""

import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intentcage.broker import guarding
from intentcage.broker.guards.git import repositories
from intentcage.broker.guards.git.guards import GitFolders
from intentcage.broker.guards.guard import Use
from intentcage.broker.native import _loop, snapshot
from intentcage.policy.decide import Policy
from intentcage.policy.git import references
from intentcage.policy.places import Places
from intentcage.policy.rules import Rules

GIT = b"/w/Repo.git"
POLICY = Policy(
    Rules(), Places(b"/w", b"/home", repositories=(GIT,), work_trees=((GIT, b"/w"),), git_configs=(b"/w/Own",))
)
RULES = snapshot.rules(POLICY, b"")
LEFT = {Use.READ: _loop.NOT_READ, Use.CHANGE: _loop.NOT_CHANGED, Use.REMOVE: _loop.NOT_REMOVED}


def hears(path, use):
    """Whether git's guard does, which must be so exactly when the loop leaves the call to Python."""
    guards = guarding.of(SimpleNamespace(sandbox=SimpleNamespace(policy=POLICY)), path, use)
    heard = any(isinstance(guard, GitFolders) for guard in guards)
    places = _loop.judge(RULES, _loop.leases(), b"", 0, path, False)[3]
    assert heard == any(places & tag for watched, tag in LEFT.items() if watched <= use)
    return heard


def test_each_watch_is_left_to_python_in_any_case_and_a_plain_file_is_not():
    watches = [watch for _, watch in guarding.watches(POLICY)]
    assert len(watches) > 30
    for watch in watches:
        path = b"".join(b"/" + b"x".join(name) if name else b"/w/deep" for name in watch.names)
        assert hears(path, watch.use) and hears(path.upper(), Use.REMOVE), path
    assert not hears(b"/w/src/a.py", Use.REMOVE) and not hears(GIT + b"/objects/ab/cdef", Use.CHANGE)


@pytest.mark.parametrize(("names", "use"), [(references._WATCHED, Use.CHANGE), (repositories._SUBSTANCE, Use.REMOVE)])
@given(data=st.data())
def test_the_guard_hears_of_each_name_that_its_checks_know(names, use, data):
    name = data.draw(st.from_regex(names, fullmatch=True))
    if not re.search(rb"\0|(?:^|/)\.{0,2}(?:/|\Z)", name) and len(name) < 255:
        assert hears(GIT + b"/" + name, use)
