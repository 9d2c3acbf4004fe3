import codecs

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from intentcage.policy.files.load import built_in, load
from intentcage.policy.files.source import RulesError
from intentcage.policy.rules import Limits
from intentcage.protocol.units import parse_duration, parse_size

SAMPLE = """\
version = 1
extends = "default"

[sandbox]
read = ["/opt/toolchain/**"]
memory = "2GiB"
cpus = 2
processes = 512
disk = "1GiB"

[forbid.secrets]
read = ["**/.token"]
except = ["**/.token.example"]
unless = ["read-secret"]

[intent.report]
about = "Write a report"
params.paths = { within = ["reports/**"] }
read = ["/srv/sales/**"]
write = ["{paths}"]
connect = ["api.example.com:443"]
ttl = "2m"
max_ttl = "30m"
"""


def meaning(raw):
    return msgspec.structs.replace(load(raw, "r.toml"), digest="")


def test_under_extends_forbids_add_up_and_intents_are_replaced_or_removed():
    rules = meaning((SAMPLE + '[intent.edit]\nwrite = ["a"]\n[intent.build]\nenabled = false').encode())
    assert (rules.floor.limits, rules.floor.disk) == (Limits(2 << 30, 2, 512), 1 << 30)
    assert set(built_in().forbids) < set(rules.forbids)
    assert (rules.intents["edit"].params, rules.intents["edit"].max_ttl, "build" in rules.intents) == ({}, 60, False)
    assert (rules.intents["report"].ttl, rules.intents["report"].max_ttl) == (120, 1800)


def test_without_extends_there_is_nothing():
    assert (meaning(b"version = 1").forbids, meaning(b"version = 1").intents) == ((), {})


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace('"2m"', "120")
        .replace("30m", "0.5 Hours")
        .replace("2GiB", "2048 mib")
        .replace("api.ex", "API.Ex")
        .encode(),
        SAMPLE.replace("reports/**", "./reports/").encode(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(raw):
    assert meaning(raw) == meaning(SAMPLE.encode())


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("version = 1", "version = 2", "r.toml:1: version: "),
        ("version = 1", "version = true", "r.toml:1: version: "),
        ("version = 1", "", "version: "),
        ('"default"', '"defualt"', "r.toml:2: extends: 'defualt' is unknown. Did you mean 'default'?"),
        ("[sandbox]", "[sandboxx]", "r.toml:4: sandboxx: unknown key"),
        ("[sandbox]", "[sandbox", "r.toml:4: not valid TOML"),
        ("/opt/toolchain/**", "/opt/*/bin", "r.toml:5: sandbox.read: "),
        ("2GiB", "lots", "r.toml:6: sandbox.memory: 'lots' is not a size"),
        ("cpus = 2", "cpus = nan", "r.toml:7: sandbox.cpus: "),
        (
            "cpus = 2",
            'capabilities = ["CAP_SYS_ADMIN"]',
            "r.toml:7: sandbox.capabilities: 'CAP_SYS_ADMIN' is not one that leaves",
        ),
        ("cpus = 2", 'without = ["forks"]', "r.toml:7: sandbox.without: "),
        ('read = ["**/.token"]', 'read = "**/.token"', "r.toml:12: forbid.secrets.read: must be a list"),
        ('read = ["**/.token"]', 'read = [".token "]', "r.toml:12: forbid.secrets.read: "),
        ('read = ["**/.token"]', "", "r.toml:11: forbid.secrets: forbids nothing"),
        ("read-secret", "read_secret", "r.toml:14: forbid.secrets.unless: "),
        ("within", "inside", "r.toml:18: intent.report.params.paths.inside: unknown key"),
        ("{paths}", "{path}", "r.toml:20: intent.report.write: 'path' is unknown"),
        ("{paths}", "out/{paths}", "r.toml:20: intent.report.write: "),
        ('ttl = "2m"', 'capabilities = ["dac_override"]', "r.toml:22: intent.report.capabilities: "),
        ('"30m"', '"1m"', "r.toml:23: intent.report.max_ttl: must not be shorter"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_key(old, new, told):
    with pytest.raises(RulesError) as raised:
        load(SAMPLE.replace(old, new).encode(), "r.toml")
    assert told in str(raised.value)


@pytest.mark.parametrize(
    "raw", [b"\xe9", b"\x7fELF\x02\x01\x01\0\0\0", b"a = " + b"[" * 5000, b"#" * (5 << 20)], ids=range(4)
)
def test_what_is_no_rules_file_at_all_is_refused(raw):
    with pytest.raises(RulesError, match=r"r\.toml"):
        load(raw, "r.toml")


@pytest.mark.parametrize(
    ("spelt", "cause"),
    [
        (r"'secrets\prod.key'", "Windows path"),
        (r'"secrets\token"', "control or invisible"),
        (r'"secrets\prod"', "Write `/` between folders"),
        ('"C:/secrets"', "Windows path"),
        ('"**/*.{pem,key}"', "list in braces"),
        ('"key[0-9].txt"', "range"),
        ('"key?.txt"', "`?`"),
        ('"!keep"', "`except`"),
        ('"$PROJECT/secrets"', "variable"),
        ('"%USERPROFILE%/.ssh"', "variable"),
        ('"~bob/.ssh"', "`~name`"),
        ('".token\u200b"', "invisible"),
        ("\u201c.token\u201d", "curly quotes"),
        ('".token"] # old\u2028write = ["b"', "U+2028"),
    ],
)
def test_a_forbid_that_would_cover_nothing_is_refused_with_the_cause(spelt, cause):
    with pytest.raises(RulesError) as raised:
        load(SAMPLE.replace('"**/.token"', spelt).encode(), "r.toml")
    assert str(raised.value).startswith("r.toml:12: ") and cause in str(raised.value)


def test_every_error_is_found_in_one_reading_and_none_twice():
    text = """version = 1
        [sandbox]
        memory = "2 big"
        cpu = 2
        read = ["/opt/*/x",
          "relative"]
        [forbid.a]
        reed = ["x"]
        [forbid.b]
        read = ["a",
          "no?",
          "z"]
        [intent.r]
        params.paths = { inside = ["a"] }
        write = ["{paths}"]
        ttl = "1 week"
        approval = "yes"
        [alerts.denial]
        [budget]
        leases = 0
        [example.x]
        allow = ["wirte a"]
    """
    with pytest.raises(RulesError, match=r"^r.toml:3: .*and 11 more") as raised:
        load(text.encode(), "r.toml")
    assert [problem.line for problem in raised.value.problems] == [3, 4, 5, 6, 8, 11, 14, 16, 17, 18, 20, 22]


@given(
    st.lists(
        st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 9), st.text('[]{}"=.,\n#a1', max_size=3)), max_size=4
    )
)
def test_a_damaged_file_loads_or_gets_errors_with_lines(edits):
    text = SAMPLE
    for at, length, inserted in edits:
        text = text[:at] + inserted + text[at + length :]
    try:
        load(text.encode(), "r.toml")
    except RulesError as error:
        assert all(1 <= problem.line <= text.count("\n") + 1 for problem in error.problems)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_means_the_same_however_an_editor_saved_it(encoding, newline):
    saved = load(SAMPLE.replace("\n", newline).encode(encoding), "r.toml")
    assert replace(saved, digest="") == replace(load(SAMPLE.encode(), "r.toml"), digest="")


def test_a_syntax_error_ends_the_reading_and_comes_with_advice():
    with pytest.raises(RulesError) as raised:
        load(b"version = 1\n[sandbox]\nmemory = 2GiB\ncpu = 2\n", "r.toml")
    (problem,) = raised.value.problems
    assert problem.line == 3 and "Put text in quotes" in problem.message


@pytest.mark.parametrize("part", ["a", '"a"', " 'a.#' "])
@pytest.mark.parametrize("statement", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(statement, part):
    text = 'version = 1\nabout = """\n"""\n' + statement.format(".".join([part] * 20_000))
    with pytest.raises(RulesError, match=r"^r.toml:4: a key has at most 16 parts"):
        load(text.encode(), "r.toml")


def test_dots_in_strings_and_comments_are_no_parts_of_a_key():
    dots = ".".join("a" * 40)
    text = f"version = 1 # {dots}\n[intent.x]\nabout = '''it's\n{dots}'''\nwrite = ['{dots}', \"\\\"{dots}\"]"
    assert len(load(text.encode(), "r.toml").intents["x"].write) == 2


def test_a_flood_of_errors_is_cut_short():
    with pytest.raises(RulesError, match="stopped after 200 errors"):
        load("\n".join(f"key{n} = 1" for n in range(5000)).encode(), "r.toml")


def test_durations_and_sizes():
    assert list(map(parse_duration, ["90", 1.5, "1h30m", "250ms", " 2 Minutes "])) == [90, 1.5, 5400, 0.25, 120]
    assert list(map(parse_size, ["1GB", "1G", "1.5 MiB"])) == [10**9, 2**30, 3 << 19]
    for bad in ("", "0s", "-1s", "1h30", "1,5s", "inf", True, "9" * 400, 10**400):
        with pytest.raises(ValueError, match="not a duration"):
            parse_duration(bad)
