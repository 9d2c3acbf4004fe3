import pytest

from intentcage.daemon import rules_file
from intentcage.policy.files.load import BUILT_IN
from intentcage.policy.files.load_rulebook import load_rulebook
from intentcage.policy.tools import lint


def warnings(raw):
    (part,) = load_rulebook(raw, "r.toml", rules_file.FilesOnDisk()).parts
    return lint.warnings(part.rules, part.document)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_in_rules_check_clean(name):
    assert warnings(rules_file.text(f"built-in:{name}")) == []


@pytest.mark.parametrize(
    ("text", "bad", "good", "told"),
    [
        ("[intent.x]\n%s", "", 'write = ["a"]', "never applies: it grants nothing"),
        ('[intent.x]\nwrite = ["%s"]\nparams.p.within = ["a"]', "a", "{p}", "never applies: nothing uses it"),
        ('[intent.x]\nread = ["%s"]', "data", "/srv/data", "never applies: the floor lets"),
        ('sandbox.without = [%s]\n[intent.x]\nexec = ["/bin/ls"]', "", '"programs"', "never applies: the floor runs"),
        ('sandbox.without = [%s]\n[intent.x]\ncalls = ["sockets"]', "", '"sockets"', "never applies: the floor has"),
        ('[intent.x]\nmemory = "%s"', "1GiB", "8GiB", "never applies: a lease only raises"),
        ('approvals.by = [%s]\n[intent.x]\nwrite = ["a"]\napproval = true', "", '"caller"', "nobody may approve"),
        ('[forbid.x]\nread = ["%s"]', "*.token", "**/*.token", "never applies below the top"),
        ("[forbid.x]\nread = ['%s']", r"keys\*", "keys/*", "that very star"),
        ('[forbid.x]\nread = ["a"]\nexcept = ["%s"]', "b/c", "a/c", "never applies: this forbid does not cover"),
        ('[forbid.x]\nread = ["a"]\nunless = ["%s"]', "fetch", "edit", "never applies: fetch grants nothing"),
        ('[forbid.x]\nread = ["a/b"]\nexcept = ["%s"]', "a", "a/b/c", "cancelled: `except` takes back"),
        ('[intent.x]\nwrite = ["%s"]', ".git/hooks/pre-push", ".git/info", "cancelled: forbid.git-hooks"),
        ('[intent.x]\nwrite = ["%s"]', ".env", ".env.example", "cancelled: forbid.secrets"),
        ('[intent.x]\nwrite = ["a/*.c"]\n[forbid.y]\nwrite = ["a"]\n%s', "", 'unless = ["x"]', "cancelled: forbid.y"),
        ('sandbox.read = ["%s"]', "~/.ssh", "~/.fonts", "cancelled: forbid.secrets"),
        ('network.level = "%s"\n[intent.x]\nconnect = ["a.example"]', "none", "public", "cancelled: the network"),
        ('network.hosts = ["a.example"]\n[intent.x]\nconnect = ["%s"]', "b.example", "a.example", "does not list"),
        ('quota.memory = "%s"', "1GiB", "8GiB", "none can start"),
        ('[intent.x]\nwrite = ["%s"]', "**", "src/**", "wide: ** is the whole workspace"),
        ('[intent.x]\nread = ["%s"]', "~", "~/data", "wide: ~ reaches all"),
        ('[intent.x]\nread = ["{p}"]\nparams.p.within = ["%s"]', "/**/*.csv", "/srv/**/*.csv", "wide: "),
        ('[intent.x]\nwrite = ["%s"]', "/etc/cron.d", "/srv/out", "what the host runs"),
        ('[intent.x]\nconnect = ["%s"]', "*.com", "*.example.com", "anyone can set up"),
        ('[intent.x]\nconnect = ["host.internal:%s"]', "*", "5432", "most services"),
        ('[intent.x]\nconnect = ["unix:/run/%s.sock"]', "docker", "db", "control of the host"),
        ('[intent.x]\nwrite = ["a"]\nmax_ttl = "%s"', "30d", "1h", "wide: a lease may last"),
        ('sandbox.agent_intents = ["%s"]', "read-secret", "build", "may give itself private data"),
    ],
)
def test_a_doubtful_rule_gets_one_warning_and_its_sound_twin_none(text, bad, good, told):
    head = 'version = 1\nextends = "default"\n'
    (found,) = warnings((head + text % bad).encode())
    assert told in found.message and found.line > 2
    assert warnings((head + text % good).encode()) == []


def test_rules_that_forbid_no_secret_are_wide():
    assert "nothing forbids reading secrets" in warnings(b"version = 1")[0].message
