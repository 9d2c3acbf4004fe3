import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intentcage.policy.decide import Policy
from intentcage.policy.files.load import BUILT_IN, built_in, load
from intentcage.policy.files.show import render
from intentcage.policy.places import IMAGINED
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Access
from intentcage.policy.tools.diff import between

REQUESTS = '[intent.a]\nconnect = ["a.test"]\nrequests.r = {{ host = "a.test", methods = {} }}'
COMBINATION = '[combination.a]\nlabels = ["private", "way-out"]\nthen = "{}"'

# The narrower rules, the wider ones, and the one line that says so.
STEPS = [
    ('[forbid.a]\nread = ["x"]', "", "forbid.a no longer forbids reading x"),
    ('[forbid.a]\nread = ["x/**"]', '[forbid.a]\nread = ["x/y"]', "forbid.a no longer forbids reading x/**"),
    ('[forbid.a]\nread = ["x"]', '[forbid.a]\nwrite = ["x"]', "forbid.a no longer forbids reading x"),
    ('[forbid.a]\nwrite = ["x"]', '[forbid.a]\nwrite = ["x"]\nexcept = ["x/y"]', "forbid.a now leaves alone x/y"),
    ('[forbid.a]\nread = ["x"]', '[forbid.a]\nread = ["x"]\ncommitted = true', "forbid.a now has committed"),
    ('[intent.b]\n[forbid.a]\nread = ["x"]', '[intent.b]\nwithout_labels = ["private"]\n[forbid.a]\nread = ["x"]\nunless = ["b"]', "forbid.a now gives way to the intent b"),
    ("", '[intent.a]\nwrite = ["x"]', "intent.a is now granted for the asking: write x"),
    ('[intent.a]\nread = ["x"]', '[intent.a]\nwrite = ["x"]', "intent.a now writes x"),
    ('[intent.a]\nparams.p.within = ["x/y"]', '[intent.a]\nparams.p.within = ["x"]', "intent.a now takes p within x"),
    ('[intent.a]\nconnect = ["a.b.test"]', '[intent.a]\nconnect = ["*.b.test"]', "intent.a now reaches *.b.test"),
    (REQUESTS.format(["GET"]), REQUESTS.format(["GET", "PUT"]), "intent.a now allows the requests GET|PUT a.test:* /"),
    (REQUESTS.format(["GET"]), '[intent.a]\nconnect = ["a.test"]', "intent.a no longer has request rules for a.test:*"),
    ("[intent.a]\napproval = true", "[intent.a]", "intent.a.approval goes from true to false"),
    ("[intent.a]", '[intent.a]\nmax_ttl = "1h"', "intent.a.max_ttl goes from 1m to 1h"),
    ('[intent.a]\nremotes = "pull"', '[intent.a]\nremotes = "push"', "intent.a.remotes goes from pull to push"),
    ('[sandbox]\ncpu_time = "1m"', "", "sandbox.cpu_time goes from 1m to none"),
    ("", '[sandbox]\ndisk = "3GiB"', "sandbox.disk goes from 2GiB to 3GiB"),
    ('[sandbox]\nwithout = ["tracing"]', "", "sandbox.without no longer has tracing"),
    ("", '[sandbox]\nread = ["/opt/x/**"]', "the floor now shows /opt/x/**"),
    ('[sandbox]\nisolation = "vm"', "", "sandbox.isolation no longer requires vm"),
    ("[sandbox]\nimages = []", "", "sandbox.images now allows *"),
    ('[network]\nlevel = "none"', "", "network.level goes from none to public"),
    ("", '[network]\nprivate = ["10.0.0.0/8"]', "network.private now has 10.0.0.0/8"),
    ('[approvals]\nby = ["operators"]', "", "approvals.by now has caller"),
    (COMBINATION.format("refuse"), COMBINATION.format("ask"), "combination.a no longer refuses private with way-out"),
    ('[alerts.probing]\nthen = "kill"', "", "alerts.probing.then goes from kill to log"),
    ("[budget]\nleases = 5", "", "budget.leases goes from 5 to none"),
    ('[quota]\nmemory = "1GiB"', "", "quota.memory goes from 1GiB to none"),
    ("", '[history]\nkeep = "1h"', "history.keep goes from 168h to 1h"),
    ("[history]\nskip = []", '[history]\nskip = ["x"]', "history.skip now has x"),
    ("[history]\noutputs = []", '[history]\noutputs = ["x"]', "history.outputs now has x"),
]  # fmt: skip


def book(text):
    return Rulebook(load(f"version = 1\n{text}".encode(), "rules.toml"))


@pytest.mark.parametrize(("narrow", "wide", "line"), STEPS, ids=[step[2] for step in STEPS])
def test_a_step_is_wider_one_way_and_narrower_the_other(narrow, wide, line):
    assert between(book(narrow), book(wide)) == ([line], [], [])
    back = between(book(wide), book(narrow))
    assert (back.wider, len(back.narrower)) == ([], 1)


def test_what_cannot_be_judged_counts_as_wider_both_ways():
    for text in ('[network]\ndns = ["11.2.3.4"]', '[notify.a]\nprogram = ["/bin/true"]'):
        for old, new in itertools.permutations((book(""), book(text))):
            assert [line.split()[-4:] for line in between(old, new).wider] == [["which", "may", "be", "wider"]]


def test_another_name_order_or_spelling_is_no_change():
    old = book('[forbid.a]\nread = ["x", "y/**"]\n[intent.b]\nttl = 60')
    assert between(old, book('[forbid.c]\nread = ["y/", "./x", "y/z"]\n[intent.b]\nttl = "1m"')) == ([], [], [])
    for name in BUILT_IN:
        assert between(Rulebook(built_in(name)), Rulebook(load(render(built_in(name)).encode(), "a"))) == ([], [], [])


PATTERNS = st.lists(st.sampled_from(["a", "b", "a/b", "*", "**/b", "a/*", "*/a"]), max_size=2)
FORBIDS = st.lists(st.tuples(PATTERNS, PATTERNS, PATTERNS).filter(lambda each: each[0] or each[1]), max_size=2)
PATHS = [
    b"/".join((IMAGINED.workspace, *names))
    for n in (1, 2, 3)
    for names in itertools.product((b"a", b"b", b"c"), repeat=n)
]


@given(FORBIDS, FORBIDS)
def test_no_path_comes_free_unless_something_is_called_wider(before, after):
    def forbids(some):
        return book("".join(f"[[forbid.a]]\nread = {r}\nwrite = {w}\nexcept = {e}\n" for r, w, e in some))

    def forbidden(rulebook):
        policy = Policy(rulebook.default, IMAGINED)
        return {(way, path) for way in (Access.READ, Access.WRITE) for path in PATHS if policy.forbidding(way, path)}

    old, new = forbids(before), forbids(after)
    assert between(old, new).wider or forbidden(old) <= forbidden(new)


def test_the_command_fails_a_job_on_widening_also_for_some_callers(cli, ws):
    (ws / "old.toml").write_text('version = 1\nextends = "reviewer"')
    (ws / "new.toml").write_text('version = 1\nextends = "reviewer"\n[callers.few]\nusers = ["7"]\nrules = "few.toml"')
    (ws / "few.toml").write_text('version = 1\nextends = "default"')
    said = cli("rules", "diff", "--fail-on-wider", "old.toml", "new.toml")
    assert (said.returncode, "  for callers.few: intent.edit is now granted" in said.stdout) == (1, True)
    assert cli("rules", "diff", "old.toml", "new.toml").returncode == 0
    assert cli("rules", "diff", "--fail-on-wider", "new.toml", "old.toml").returncode == 0
