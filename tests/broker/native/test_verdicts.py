"""The native loop's matcher and verdict, held to decide() on generated rules, leases and paths."""

import os
import sys

from hypothesis import example, given, settings
from hypothesis import strategies as st

from intentcage.broker import keeper_protocol
from intentcage.broker.native import _loop, snapshot
from intentcage.policy import patterns
from intentcage.policy.decide import FLOOR_ALLOWS, Policy, by_preference, decide
from intentcage.policy.files.load import built_in
from intentcage.policy.history import HistoryRules, Skipping
from intentcage.policy.intents import Rights, grant
from intentcage.policy.leases import Cover, LeaseScope, Subject
from intentcage.policy.places import IMAGINED, Places
from intentcage.policy.rules import Access, Forbid, Rules, Template

EXAMPLES = int(os.environ.get("INTENTCAGE_VERDICTS", 1000))
PLACES = Places(b"/w", b"/home/u", trees=(b"/usr",), links=((b"/w/abc", b"/w/b"),))
NOW = 5
pieces = st.sampled_from(["a", "b", "abc", ".a", "*", "a*", "*bc", "*a*b", "abc*abc", "**", "**", "é*"])
texts = st.builds(
    lambda start, some, end: start + "/".join(some) + end,
    st.sampled_from(["", "", "", "/**/", "/usr/"]),
    st.lists(pieces, min_size=1, max_size=3),
    st.sampled_from(["", "", "/"]),
)
some = st.lists(texts, max_size=2)
few = st.just([]) | st.just([]) | some
paths = st.builds(
    lambda start, names: (start + "/".join(names)).encode(),
    st.sampled_from(["/w/"] * 5 + ["/usr/", "/wa/", "/"]),
    st.lists(st.sampled_from(["a", "b", "ab", "abc", "abcabc", ".a", "bab", "éa", "A"]), min_size=1, max_size=4),
)
intents = st.sampled_from(["x", "y"])
forbids = st.lists(st.tuples(few, few, few, few, few, st.frozensets(intents)), max_size=2)
leases = st.lists(
    st.tuples(intents, some, few, few, st.sampled_from([4, 6, 6, 7]), st.sampled_from([None, None, "c1", "c2"])),
    max_size=3,
)


def bound(texts):
    return tuple(PLACES.bind(patterns.parse(text)) for text in texts)


def judge(policy, scopes, path, subject=Subject.FILE):
    flat = [
        (
            each.id.encode(),
            (each.command or "").encode(),
            0,
            each.deadline,
            True,
            True,
            False,
            snapshot.paths_of(each.rights),
            (),
        )
        for each in by_preference(scopes)
    ]
    rules = snapshot.rules(policy, b"")
    return _loop.judge(rules, _loop.leases(*flat), b"c1", NOW, path, Subject.FOLDER in subject)


def scopes_of(leases):
    return [
        LeaseScope(
            f"l{number}",
            Rights(name, name, 1, 1, write=bound(named + ignored), ignored=len(ignored), not_ignored=bound(but)),
            deadline,
            command,
        )
        for number, (name, named, ignored, but, deadline, command) in enumerate(leases)
    ]


@settings(max_examples=EXAMPLES)
@example([], [("x", [], ["a/"], [], 6, None)], [b"/w/a", b"/w/a/b"], Subject.FILE)
@example([(["abc"], [], [], [], [], frozenset())], [("x", ["**"], [], [], 6, None)], [b"/w/b"], Subject.FILE)
@given(forbids, leases, st.lists(paths, min_size=8, max_size=8), st.sampled_from([Subject(n) for n in (0, 1, 2, 4, 5)]))
def test_it_allows_just_what_decide_allows_where_no_forbid_names_the_path(forbids, leases, paths, subject):
    real = [
        Forbid(f"forbid.{n}", "", *(tuple(map(Template, bound(part))) for part in parts), unless=unless)
        for n, (*parts, unless) in enumerate(forbids)
    ]
    policy, scopes = Policy(Rules(forbids=tuple(real)), PLACES), scopes_of(leases)
    live = [each for each in scopes if each.deadline > NOW and each.command in (None, "c1")]
    for path in paths:
        _, reads, lease, places, _ = judge(policy, scopes, path, subject)
        writing = decide(policy, Access.WRITE, path, live, subject)
        if reads:
            assert decide(policy, Access.READ, path, live) is FLOOR_ALLOWS
        if lease:
            assert (writing.lease.id.encode(), writing.cover) == (lease, Cover.NAMED)
            assert not policy.forbidding(Access.WRITE, path, subject) and not policy.lifts_forbid(path)
        if not places & (_loop.NOT_READ | _loop.NOT_CHANGED):
            assert reads == policy.in_floor(path)
            assert bool(lease) == (writing.cover is Cover.NAMED and path.startswith(b"/w/"))
        elif not forbids:
            raise AssertionError("it leaves a path to Python that nothing names")


@settings(max_examples=EXAMPLES // 2)
@given(st.lists(texts, max_size=4), st.lists(paths, min_size=8, max_size=8))
def test_it_finds_the_same_skipped_folder_as_the_handlers(texts, paths):
    skip = bound(text for text in texts if patterns.parse(text).names not in ((), (patterns.ANY_NAMES,)))
    policy = Policy(Rules(history=HistoryRules(skip=skip)), PLACES)
    for path in paths:
        assert judge(policy, [], path)[4] == Skipping(skip).top_of(path)


@settings(max_examples=EXAMPLES // 2)
@given(st.lists(st.sampled_from([b"", b".", b"..", b"...", b"a", b".a", b"\xff", b"n" * 255, b"n" * 256]), max_size=20))
def test_a_path_is_plain_only_if_it_has_no_way_up_and_ends_with_a_name(names):
    spelt = b"/" + b"/".join(names)
    found = judge(Policy(Rules(), PLACES), [], spelt)
    plain = names and b".." not in names and names[-1] not in (b"", b".") and b"n" * 256 not in names
    if not plain:
        assert found is None
    elif len(spelt) < 4000:
        assert found[0] == b"/" + os.path.normpath(spelt).lstrip(b"/")


def test_each_pattern_of_the_built_in_forbids_is_left_to_python():
    policy = Policy(built_in(), IMAGINED)
    everything = grant(policy.rules, IMAGINED, "edit", {"paths": ["**"]}, "", with_command=True)
    flat = _loop.leases((b"l1", b"", 0, 9, True, True, False, snapshot.paths_of(everything), ()))
    rules = snapshot.rules(policy, b"")
    assert _loop.judge(rules, flat, b"c1", NOW, b"/workspace/src/a.py", False)[1:3] == (True, b"l1")
    for access in (Access.READ, Access.WRITE):
        named = policy.named(access)
        assert len(named) > 150
        for pattern in named:
            for star, folders in ((b"", b""), (b"x.y", b"/workspace/deep")):
                path = b"".join(b"/" + (star.join(name) or b"x") if name else folders for name in pattern.names)
                _, reads, lease, _, _ = _loop.judge(rules, flat, b"c1", NOW, path, False)
                assert lease is None and not (reads and access is Access.READ), path


marks = st.lists(st.sampled_from(["~", "#", ".bak", " (1)", " copy", ".1", "-2", ".swp", ".txt", "_old"]), max_size=2)
copies = st.builds(
    lambda start, stem, inner, extension, outer: start + stem + "".join(inner) + extension + "".join(outer),
    st.sampled_from(["", "", ".", "#", "Copy of "]),
    st.sampled_from(["a", ".a", "a.b"]),
    marks,
    st.sampled_from(["", ".b", ".txt"]),
    marks,
)


@settings(max_examples=EXAMPLES // 2)
@given(
    st.sampled_from(["a", ".a", "a.b", "*.b", "a*.b", "a.*", "a.txt", "a.b.b", "a/a.b", "**/.a/*.b", "/**/a", "/w.b"]),
    st.lists(st.lists(copies, min_size=1, max_size=2), min_size=8, max_size=8),
    st.sampled_from([Subject.FILE, Subject.FOLDER]),
)
def test_every_copy_of_a_forbidden_name_is_left_to_python(text, paths, subject):
    policy = Policy(Rules(forbids=(Forbid("forbid.f", read=(Template(patterns.parse(text)),)),)), PLACES)
    for path in (("/w/" + "/".join(names)).encode() for names in paths):
        if policy.forbidding(Access.READ, path, subject):
            assert judge(policy, [], path)[3] & _loop.NOT_READ


def test_the_loop_has_the_numbers_of_the_keepers_protocol():
    ours = {f"KEEP_{each.name}": each for each in keeper_protocol.Change}
    ours["AT_ONCE_MS"] = keeper_protocol.AT_ONCE_MS
    assert {name: getattr(_loop, name) for name in ours} == ours


def test_the_loop_keeps_what_it_was_handed_until_it_gets_another():
    sandbox = _loop.sandbox(-1, False, False)
    for make, hand in [
        (lambda: snapshot.rules(Policy(built_in(), IMAGINED), b""), lambda it: _loop.set_rules(sandbox, it)),
        (_loop.leases, lambda it: _loop.set_leases(sandbox, it, False)),
    ]:
        first = make()
        alone = sys.getrefcount(first)
        hand(first)
        assert sys.getrefcount(first) == alone + 1
        hand(make())
        assert sys.getrefcount(first) == alone
