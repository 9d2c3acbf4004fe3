"""Patterns and decide(), held to a model that fits on a screen."""

import fnmatch
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from intentcage.policy import patterns
from intentcage.policy.decide import Policy, decide
from intentcage.policy.files.load import built_in, load
from intentcage.policy.intents import Refusal, Rights, grant
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.matcher import Matcher
from intentcage.policy.places import Places
from intentcage.policy.rules import Access, Forbid, Rules, Template

PLACES = Places(b"/w", b"/home/u")
texts = st.lists(st.sampled_from(["a", "b", ".a", "*", "a*", "*a*b", "**"]), min_size=1, max_size=3).map("/".join)
paths = st.lists(st.sampled_from(["a", "b", "ab", ".a", "bab"]), min_size=1, max_size=4).map("/".join)
some = st.lists(texts, max_size=2)
intents = st.sampled_from(["x", "y"])


def covers(text, path):
    def match(wanted, names):
        if not wanted:
            return True
        if wanted[0] == "**":
            return any(match(wanted[1:], names[n:]) for n in range(len(names) + 1))
        return bool(names) and fnmatch.fnmatchcase(names[0], wanted[0]) and match(wanted[1:], names[1:])

    return match(text.split("/"), path.split("/"))


def model(access, path, forbids, leases):
    def named(*lists):
        return any(covers(text, path) for texts in lists for text in texts)

    against = [
        unless for read, write, but, unless in forbids if named(read, write * (access == "write")) and not named(but)
    ]
    granted = any(
        named(write, read * (access == "read")) and all(name in u for u in against) for name, read, write in leases
    )
    return granted or (access == "read" and not against)


def bound(texts):
    return tuple(PLACES.bind(patterns.parse(text)) for text in texts)


@settings(max_examples=600)
@given(
    st.sampled_from([Access.READ, Access.WRITE]),
    paths,
    st.lists(st.tuples(some, some, some, st.frozensets(intents)), max_size=3),
    st.lists(st.tuples(intents, some, some), max_size=3),
)
def test_decide_agrees_with_the_model_in_any_order(access, path, forbids, leases):
    real_forbids = [
        Forbid(f"forbid.{n}", "", *(tuple(map(Template, bound(part))) for part in parts), unless=unless)
        for n, (*parts, unless) in enumerate(forbids)
    ]
    real_leases = [
        LeaseScope(str(n), Rights(name, name, 1, 1, read=bound(r), write=bound(w)), 0)
        for n, (name, r, w) in enumerate(leases)
    ]
    one, other = (
        decide(
            Policy(Rules(forbids=tuple(real_forbids[::step])), PLACES),
            access,
            b"/w/" + path.encode(),
            real_leases[::step],
        )
        for step in (1, -1)
    )
    assert one == other
    assert one.allowed == model(access, path, forbids, leases)


def forbidding(read=(), write=(), unless=()):
    return Forbid(
        "forbid.f", "", *(tuple(map(Template, bound(part))) for part in (read, write)), unless=frozenset(unless)
    )


def lease_of(name, read, write):
    return LeaseScope(name, Rights(name, name, 1, 1, read=bound(read), write=bound(write)), 0)


accesses = st.sampled_from([Access.READ, Access.WRITE])
subjects = st.sampled_from(
    [kind | new for kind in (Subject.FILE, Subject.FOLDER, Subject.LINK) for new in (Subject.FILE, Subject.NEW)]
)
any_leases = st.lists(st.builds(lease_of, intents, some, some), max_size=3)
any_forbids = st.lists(st.builds(forbidding, some, some, st.frozensets(intents)), max_size=2)


@given(accesses, paths, subjects, any_forbids, any_leases)
def test_what_nothing_allows_is_denied(access, path, subject, forbids, leases):
    policy = Policy(Rules(forbids=tuple(forbids)), PLACES)
    assert not decide(policy, Access.WRITE, b"/w/" + path.encode(), [], subject).allowed
    assert not decide(policy, access, b"/elsewhere/" + path.encode(), leases, subject).allowed


@given(accesses, paths, subjects, any_forbids, any_leases, st.integers(1, 4))
def test_a_forbid_beats_every_lease_that_it_does_not_name(access, path, subject, others, leases, depth):
    above = "/".join(path.split("/")[:depth])
    leases = [*leases, lease_of("x", [], ["**"])]

    def allowed(*forbids):
        return decide(Policy(Rules(forbids=forbids), PLACES), access, b"/w/" + path.encode(), leases, subject).allowed

    assert not allowed(forbidding(read=[above], unless=["z"]), *others)
    assert allowed(forbidding(read=[above], unless=["x"]))


@given(accesses, paths, subjects, any_forbids, any_leases)
def test_one_more_forbid_or_one_lease_less_never_allows_more(access, path, subject, forbids, leases):
    def allowed(forbids, leases):
        policy = Policy(Rules(forbids=tuple(forbids)), PLACES)
        return decide(policy, access, b"/w/" + path.encode(), leases, subject).allowed

    assert allowed(forbids, leases[1:]) <= allowed(forbids, leases) <= allowed(forbids[1:], leases)


@given(st.permutations(range(4)), st.lists(texts, min_size=4, max_size=4))
def test_the_order_of_rules_in_a_file_never_matters(order, named):
    tables = [f'[{("forbid", "intent")[n % 2]}.r{n}]\nwrite = ["{text}"]' for n, text in enumerate(named)]
    one, other = (
        load("\n".join(["version = 1", *(tables[n] for n in each)]).encode(), "") for each in (range(4), order)
    )
    assert (one.forbids, list(one.intents.items())) == (other.forbids, list(other.intents.items()))


WITHIN = load(b'version = 1\n[intent.x]\nparams.p = { within = ["a/*b/**"] }\nwrite = ["{p}"]', "")
_PIECES = [
    "a",
    "b",
    "ab",
    "/",
    "/",
    "..",
    ".",
    "*",
    "**",
    "{",
    "}",
    "{p}",
    "{git}",
    ",",
    "~",
    "\\",
    "\\x2e",
    "\\x2f",
    "/w",
    "?",
    "[",
]


@settings(max_examples=300)
@given(
    st.sampled_from(["", "a/", "a/b/", "a/*b", "/w/a/b/"]), st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)
)
def test_no_parameter_reaches_past_within(start, rest):
    try:
        rights = grant(WITHIN, PLACES, "x", {"p": [start + rest]}, "", with_command=False)
    except Refusal:
        return
    (pattern,) = rights.write
    for star in (b"", b"x", b"x/y"):  # only `**` stands for several names
        names = [star.partition(b"/")[0].join(name) if name else star for name in pattern.names]
        reached = os.path.normpath(b"/" + b"/".join(names)).decode()
        assert reached.startswith("/w/") and covers("a/*b", reached[3:])


words = st.text("abc", max_size=4)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(words, words, words), min_size=40, max_size=60, unique=True),
    st.lists(st.text("abc", min_size=1, max_size=9), min_size=5),
)
def test_many_names_with_stars_match_as_few_do(parts, names):
    many = {f"{first}*{middle or 'a'}*{last}" for first, middle, last in parts}
    matcher = Matcher((patterns.parse("/" + text), text) for text in many)
    for name in names:
        assert matcher.covering(b"/" + name.encode()) == {text for text in many if fnmatch.fnmatchcase(name, text)}


@given(texts, texts, st.lists(paths, min_size=8, max_size=8))
def test_patterns_that_share_a_path_may_overlap(one, other, samples):
    if any(covers(one, path) and covers(other, path) for path in samples):
        assert patterns.may_overlap(patterns.parse(one), patterns.parse(other))


@settings(max_examples=600)
@given(texts, texts, st.lists(paths, min_size=8, max_size=8))
def test_a_pattern_within_another_reaches_no_further(outer, inner, samples):
    assert patterns.contains(patterns.parse(outer), patterns.parse(outer))
    if patterns.contains(patterns.parse(outer), patterns.parse(inner)):
        assert all(covers(outer, path) for path in samples if covers(inner, path))


@given(st.binary(min_size=1, max_size=12).filter(lambda name: not {0, 47} & set(name) and name not in (b".", b"..")))
def test_an_escaped_name_means_only_itself(name):
    assert patterns.parse(patterns.escape(name)) == patterns.Pattern(((name,),), "workspace")


def test_only_stars_are_special_and_matching_never_takes_long():
    matcher = Matcher(
        (PLACES.bind(patterns.parse(text)), text) for text in ("app/[id]/page.tsx", "{a,b}?", "*a" * 30 + "b")
    )
    assert matcher.covering(b"/w/app/[id]/page.tsx") and matcher.covering(b"/w/{a,b}?")
    assert not any(map(matcher.covering, (b"/w/app/i/page.tsx", b"/w/ax", b"/w/" + b"a" * 255)))


@pytest.mark.parametrize(
    "path", ["..", "a/../../b", "/etc", "/w2", "~/a", "/**", "/*/a", "\\x2e\\x2e/a", "a\\/b", "", "a\\", "**.py"]
)
def test_no_parameter_reaches_past_the_workspace(path):
    with pytest.raises(Refusal):
        grant(built_in(), PLACES, "edit", {"paths": [path]}, "", with_command=False)


@pytest.mark.parametrize(
    ("path", "readable", "writable"),
    [
        *(
            (path, False, False)
            for path in (".env", "a/.env.local", ".ssh/config", "tls/server.key", ".aws/credentials", ".netrc")
        ),
        *(
            (path, False, False)
            for path in (".envrc", ".env~", "prod.env", "secrets.yaml.bak", "id_ed25519_work", "www.example/.env")
        ),
        *(
            (path, True, True)
            for path in ("secrets.py", "jest.env.js", "cache.key.ts", "id_rsa.pub", "prod.tfvars.example", ".nvmrc")
        ),
        *(
            (path, True, False)
            for path in (
                ".git/config",
                "a/.git/hooks/x",
                "lefthook-local.yml",
                "a/mise.toml",
                "a/.github/workflows/ci.yml",
                ".vscode/tasks.json",
                ".claude/settings.json",
                ".mcp.json",
            )
        ),
        *(
            (path, True, True)
            for path in (
                ".env.example",
                "venv/lib/site-packages/certifi/cacert.pem",
                ".git/refs/heads/config",
                "environment.py",
            )
        ),
    ],
)
def test_the_built_in_forbids(path, readable, writable):
    lease = LeaseScope("l", grant(built_in(), PLACES, "edit", {"paths": ["**"]}, "", with_command=False), 0)
    verdicts = [
        decide(Policy(built_in(), PLACES), access, b"/w/" + os.fsencode(path), [lease]).allowed
        for access in (Access.READ, Access.WRITE)
    ]
    assert verdicts == [readable, writable]


@pytest.mark.parametrize(
    ("intent", "on_use", "writable"),
    [
        ("edit", False, True),
        ("install", False, True),
        ("build", False, False),
        ("edit", True, False),
        ("install", True, False),
    ],
)
def test_bytecode_is_written_only_under_an_edit_or_an_install_that_was_asked_for(intent, on_use, writable):
    rights = grant(built_in(), PLACES, intent, {"paths": ["**"]} if intent == "edit" else {}, "", with_command=False)
    lease = LeaseScope("l", replace(rights, on_use=on_use), 0)
    for name in (b"b.cpython-311.pyc", b"b.cpython-311.pyc.1234"):
        assert (
            decide(Policy(built_in(), PLACES), Access.WRITE, b"/w/build/__pycache__/" + name, [lease]).allowed
            == writable
        )


@pytest.mark.parametrize(
    ("name", "temporary"),
    [
        *(
            (name, True)
            for name in (
                "sedAb12Cd",
                "a.txt.tmp",
                ".a.txt.swp",
                "a.txt~",
                "#a.txt#",
                "a.txt.oQx81zZ",
                "a.txt.2749021",
                "tmpk3_9ax0q",
                "4913",
            )
        ),
        *(
            (name, False)
            for name in (
                "conftest.py",
                "a.txt.py",
                "b.txt.tmp",
                "setup.py",
                "sitecustomize.py",
                "Makefile",
                "tmp.py",
                "a.pth",
            )
        ),
    ],
)
def test_which_names_are_temporary_neighbours(name, temporary):
    lease = LeaseScope("l", Rights("edit", "", 1, 1, write=bound(["a.txt"])), 0)
    assert bool(lease.cover(Access.WRITE, b"/w/" + name.encode(), Subject.NEW)) == temporary
    assert not lease.cover(Access.WRITE, b"/w/" + name.encode(), Subject.FILE)
