"""Rules that are split over files, and chosen by the caller."""

import os

import pytest
from msgspec.structs import replace

from intentcage.client import Client
from intentcage.daemon import rules_file
from intentcage.policy.network import Level
from intentcage.policy.oversight import Person
from intentcage.protocol.errors import IntentcageError

FORBID = '[forbid.tokens]\nread = ["**/*.token"]'
INTENT = '[intent.notes]\nwrite = ["notes"]'


@pytest.fixture
def rulebook(top):
    def read(main, **others):
        for name, text in {"main": main, **others}.items():
            path = top / f"{name.replace('__', '/')}.toml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"version = 1\n{text}")
        return rules_file.read(str(top / "main.toml"))

    return read


def meaning(rulebook):
    return replace(rulebook.default, digest="")


def test_split_rules_mean_the_same_in_any_order(rulebook):
    whole = rulebook(f'extends = "default"\n{FORBID}\n{INTENT}\n[sandbox]\ncpus = 1\nprocesses = 9')
    parts = {
        "a": f'include = ["c.toml"]\n{FORBID}\n[sandbox]\ncpus = 1',
        "b": 'include = ["c.toml"]\n[sandbox]\nprocesses = 9',
    }
    for names in ('"a.toml", "b.toml"', '"b.toml", "a.toml"'):
        assert meaning(rulebook(f"include = [{names}]", c=f'extends = "default"\n{INTENT}', **parts)) == meaning(whole)


def test_the_book_lists_every_file_and_folder_and_its_digest_covers_them(rulebook, top):
    main = 'include = ["a.toml", "d"]\n[callers.x]\nusers = ["7"]\nrules = "x.toml"'
    texts = {"a": FORBID, "d__n": INTENT, "x": ""}
    first = rulebook(main, **texts)
    assert sorted(first.files) == [str(top / name) for name in ("a.toml", "d", "d/n.toml", "main.toml", "x.toml")]
    assert rulebook(main, **texts).default.digest == first.default.digest
    for name, text in texts.items():
        assert rulebook(main, **{**texts, name: text + "\n# changed"}).default.digest != first.default.digest


@pytest.mark.parametrize(
    ("main", "others", "told"),
    [
        ('include = ["gone.toml"]', {}, r"main.toml:2: include: cannot read .*gone.toml: No such file"),
        ('include = ["d/*.toml"]', {}, "with no star"),
        (f'include = ["a.toml"]\n{INTENT}', {"a": INTENT}, r"a.toml:2: intent.notes: it also stands at .*main.toml:3"),
        ('include = ["a.toml"]\nsandbox.cpus = 1', {"a": "sandbox.cpus = 2"}, "sandbox.cpus: it also stands at"),
        ('include = ["a.toml"]\nextends = "default"', {"a": 'extends = "strict"'}, "extends: it also stands at"),
        ('include = ["a.toml"]', {"a": 'include = ["main.toml"]'}, "main.toml includes .*a.toml includes .*main.toml"),
        ('include = ["a.toml"]', {"a": "[sandbox]\n\ncpu = 1"}, "a.toml:4: sandbox.cpu: unknown key"),
        ('include = ["n0.toml"]', {f"n{n}": f'include = ["n{n + 1}.toml"]' for n in range(20)}, "at most 16 deep"),
        ('include = ["d"]', {f"d__n{n}": "" for n in range(300)}, "at most 256 files"),
        ('include = ["d"]', {f"d__n{n}": "#" * (3 << 20) for n in range(3)}, "8 MiB in all"),
        ('include = ["d"]', {"d__a": FORBID}, "a.toml:2: forbid: the rules could grow wider"),
        ('include = ["d"]\nextends = "default"', {"d__a": "[intent.edit]\nenabled = false"}, "could grow wider"),
        ('[callers.x]\nusers = ["7"]\nrules = "gone.toml"', {}, "callers.x.rules: cannot read"),
        ('[callers.x]\nrules = "a.toml"', {"a": ""}, "holds for nobody"),
        ('[callers.x]\nusers = ["no-such-one"]\nrules = "a.toml"', {"a": ""}, "there is no user"),
        (
            '[callers]\nx = {users = ["7"], rules = "a.toml"}\ny = {users = ["7"], rules = "a.toml"}',
            {"a": ""},
            "id 7 too",
        ),
        (
            '[callers.x]\nusers = ["7"]\nrules = "a.toml"',
            {"a": '[callers.y]\nusers = ["8"]'},
            "a.toml:2: callers: only",
        ),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_split_rules_that_are_unclear_or_incomplete_are_refused(rulebook, main, others, told):
    with pytest.raises(IntentcageError, match=told):
        rulebook(main, **others)


def test_an_included_file_that_is_empty_or_a_pipe_is_refused(rulebook, top):
    (top / "empty.toml").touch()
    os.mkfifo(top / "pipe.toml")
    for name, told in (("empty", "empty.toml:1: version"), ("pipe", "Not a regular file")):
        with pytest.raises(IntentcageError, match=told):
            rulebook(f'include = ["{name}.toml"]')


def test_a_file_in_a_folder_may_forbid_once_it_is_named(rulebook):
    assert rulebook('include = ["d", "d/a.toml"]', d__a=FORBID).default.forbids


def test_a_learnt_file_fits_into_a_folder_but_cannot_be_what_brings_the_forbids(rulebook):
    learnt = f'extends = "default"\n{INTENT}'
    assert list(rulebook('extends = "reviewer"\ninclude = ["d"]', d__a=learnt).default.intents) == [
        "descriptor",
        "notes",
    ]
    with pytest.raises(IntentcageError, match="extends: the rules could grow wider"):
        rulebook('include = ["d"]', d__a=learnt)


def test_callers_get_their_own_intents_under_everyones_forbids_and_settings(rulebook):
    callers = '[callers.team]\ngroups = ["50"]\nrules = "team.toml"\n[callers.one]\nusers = ["7"]\nrules = "one.toml"'
    main = f'extends = "default"\nnetwork.level = "none"\nbudget.leases = 3\nsandbox.cpus = 1\n{FORBID}\n{callers}'
    found = rulebook(main, team='extends = "reviewer"', one=f"sandbox.cpus = 2\n{INTENT}")
    one, team, other = (found.for_caller(Person(uid, frozenset({gid}))) for uid, gid in ((7, 50), (8, 50), (9, 9)))
    assert (list(one.intents), list(team.intents), other) == (["notes"], ["descriptor"], found.default)
    assert (one.floor.limits.cpus, team.floor.limits.cpus) == (2, 1)
    for rules in (one, team):
        assert (rules.forbids, rules.oversight, rules.network.level) == (other.forbids, other.oversight, Level.NONE)


@pytest.mark.root
def test_a_daemon_follows_split_rules_and_no_lease_reaches_them(rulebook, top, ws):
    main = '[callers.root]\nusers = ["root"]\nrules = "ws/mine.toml"'
    rulebook(f'include = ["ws/a.toml"]\n{main}', ws__a=FORBID, ws__mine='[intent.all]\nwrite = ["**"]')
    with Client.embedded(top / "main.toml") as cage, cage.sandbox(ws) as box:
        done = [
            box.run(["touch", name], intents=["all"]).exit_code == 0
            for name in ("new", "x.token", "a.toml", "mine.toml")
        ]
    assert done == [True, False, False, False]
