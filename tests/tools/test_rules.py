"""Rows that the rules add."""

import re
import subprocess
import tomllib

import jsonschema
import pytest
from msgspec.structs import replace

from intentcage.client import IntentcageError
from intentcage.inference import reading
from intentcage.inference.propose import propose
from intentcage.policy.files import show
from intentcage.policy.files.load import built_in, load
from intentcage.policy.files.schema import schema
from intentcage.policy.files.source import RulesError
from intentcage.protocol.messages import Inference
from tests.support import INTENTCAGE, ROOT, major, ok, sh
from tests.tools.world import INDEX, SECRET

TOP = 'version = 1\nextends = "default"\n'
TIDY = re.search(r"(?s)\[tool\.tidy\].*?(?=```)", (ROOT / "docs/tools.md").read_text())[0]
SETTINGS = f'[server]\nurl = "{INDEX}"\ntoken = "{SECRET}"\npin = "4711"\n[style]\nwidth = 99\nnote = "private"\n'


def test_a_tool_of_the_rules_gets_its_index_login_settings_downloads_and_lock_file(dev):
    dev.serves(INDEX, {"/tea": "served\n"})
    dev.writes({"~/.config/tidy/config.toml": SETTINGS, "~/.cache/tidy/old": "own\n", "tidy.toml": ""})
    dev.sets(TIDY_COLOR="never", TIDY_OTHER="private")
    script = f"curl -fsS {INDEX}/tea > tidy.lock && cat tidy.lock $TIDY_CACHE/old ~/.config/tidy/config.toml; env | grep ^TIDY_[CO][OT]"
    assert major(dev.sandbox().run(sh(script), intents=["install"]))
    _, printed = dev.installs(script, rules=TIDY)
    assert printed == f'served\nown\nserver.url = "{INDEX}"\nstyle.width = 99\nTIDY_COLOR=never\n'


def test_its_install_is_inferred_as_one(cage_under, ws):
    def inferred(rules):
        return propose(reading.read, "tidy add tea", cage_under(rules).rules(), str(ws), None, None, None)

    assert inferred("").inference is Inference.ON_USE
    assert (found := inferred(TIDY)).inference is Inference.INSTALL
    assert {intent.name for intent in found.needed} == {"install", "build"}


def test_a_row_adds_to_the_built_in_one_of_its_name_or_removes_it(dev):
    def reaches(rules, url):
        return not major(dev.sandbox(rules).run(["curl", "-s", url], intents=["install"]))

    ours = "https://sum.golang.org/lookup/go.example.com/a@v1.0.0"
    more = '[tool.go]\nnames = ["go.example.com"]'
    assert not reaches("", ours) and reaches(more, ours) and reaches(more, ours.replace("go.example", "github"))
    assert not reaches("[tool.go]\nenabled = false", ours.replace("go.example", "github"))


@pytest.mark.parametrize("private", ["token", "hub/credentials.json", ".tidyrc"])
def test_downloads_with_a_login_among_them_are_refused(dev, private):
    dev.writes({"~/.cache/tidy/tokenizer-1.0.tgz": "", "tidy.toml": ""})
    assert ok(dev.sandbox(TIDY).run(sh("ls $TIDY_CACHE/"))) == "tokenizer-1.0.tgz\n"
    dev.writes({f"~/.cache/tidy/{private}": SECRET})
    with pytest.raises(IntentcageError, match=f"tool.tidy would show .* has {private}, which may hold a login"):
        dev.sandbox(TIDY)


def test_a_folder_that_a_row_takes_for_an_index_is_not_shown(dev):
    dev.writes({"~/notes/diary": ""})
    box = dev.sandbox(f'[tool.tidy]\nindex.main.urls = ["{dev.home}/notes"]')
    assert box.run(["ls", dev.home / "notes"]).exit_code
    dev.sets(PIP_FIND_LINKS=dev.home / "notes")
    assert ok(dev.sandbox().run(["ls", dev.home / "notes"])) == "diary\n"


OWN = 'settings.own = { paths = ["~/.aws/credentials"], format = "ini", inside = ".aws/credentials"%s }'


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (OWN % "", "needs both `inside` and `keep`"),
        (OWN % ', keep = ["*"]', "A star could stand for a secret"),
        (OWN % ', keep = ["default.aws_secret_access_key"]', "looks like a login"),
        ('variables = ["AWS_*"]', "A star could stand for a secret"),
        ('variables = ["GH_TOKEN"]', "looks like a login"),
        ('copies = ["~/.netrc"]', "unknown key"),
        ('shows = ["~/.ssh"]', "unknown key"),
        ('instals = ["a"]', "installs"),
        ('installs = ["~/.bashrc"]', "must lie in the workspace"),
        ('public = ["*.example.com"]', "one host"),
        ('public = ["https://example.com"]', "no scheme"),
        ('public = ["example.com/<name>"]', "needs `names`"),
        ('sets = ["PATH=/x"]', "the sandbox's own"),
        ('settings.own = { paths = ["tidy.toml"], format = "toml" }', "a path that begins with ~/"),
        ('settings.own = { paths = ["~/a"], format = "tom" }', "toml"),
        ('settings.own = { paths = ["~/a"] }', "needs `format`"),
        ('index.main.urls = ["{a"]', "no other brace"),
        ('downloads.a = { folder = "~/a" }', "needs `link` or `variable`"),
        ('downloads.npm = { folder = "~/a", variable = "A" }', "tool.npm has downloads of this name"),
        ('downloads.a = { folder = "~/a", link = ".cargo" }', "collides with"),
        ('downloads.a = { folder = "~/a", link = "../a" }', "a plain path"),
        ("enabled = false", "no such row"),
        (f"manifests = {[str(n) for n in range(257)]}", "at most 256"),
    ],
)
def test_a_row_that_is_wrong_or_could_carry_a_secret_is_refused_with_its_line(row, complaint):
    with pytest.raises(RulesError) as caught:
        load(f"{TOP}[tool.tidy]\n{row}".encode(), "r.toml")
    assert re.fullmatch(r"r\.toml:[34]: tool\.tidy.*", str(caught.value)) and complaint in str(caught.value)


def test_rows_are_shown_as_rules_that_load_the_same_and_fit_the_schema(top):
    text = f"{TOP}{TIDY}\n[tool.bun]\nenabled = false\n"
    (top / "rules.toml").write_text(text)
    shown = subprocess.check_output([*INTENTCAGE, "rules", "show", top / "rules.toml"], text=True)
    rules = load(text.encode(), "r.toml")
    assert replace(load(shown.encode(), "shown"), digest=rules.digest) == rules
    assert tomllib.loads(shown)["tool"] == tomllib.loads(text)["tool"]
    jsonschema.validate(tomllib.loads(shown), schema())
    before, after = (set(show.rights(each.intents["install"])["write"]) for each in (built_in(), rules))
    assert after - before == {"**/tidy.lock"} and "**/bun.lock" in before - after
