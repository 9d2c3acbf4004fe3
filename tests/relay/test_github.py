"""The real gh against a server of our own, and request rules that tell a query from a mutation."""

import json
import os

import pytest

from intentcage.client import Intent, IntentRefused
from tests.relay.forge import TOKEN, Forge
from tests.support import GIT, ROOT, host, major, ok, sh

CREATE = "gh pr create --head mine --base main --title Fix --body text"
MUTATION = "mutation { addStar }"


@pytest.fixture
def forge(net):
    net.forge = Forge()
    return net.forge


@pytest.fixture
def project(forge, net, top, ws, cage_under, monkeypatch):
    """Gives a sandbox on a repository at that host, for which the user's gh has a login."""
    (top / "home/.config/gh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.setenv("PATH", f"{ROOT}/.tools/gh/bin:{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith(("GH_", "GITHUB_", "XDG_", "DBUS_"))]:
        monkeypatch.delenv(name)
    (top / "home/.config/gh/config.yml").write_text('version: "1"\n')
    host(ws, f"{GIT} init -q; {GIT} commit -q --allow-empty -m first; git remote add origin x; git switch -qc mine")
    cage = cage_under(net.rules)

    def make(url="git@github.com:acme/app.git", logged_in="github.com", **options):
        (top / "home/.config/gh/hosts.yml").write_text(f"{logged_in}:\n    oauth_token: {TOKEN}\n    user: me\n")
        host(ws, f"git remote set-url origin {url}")
        return cage.sandbox(ws, **options)

    return make


@pytest.mark.parametrize(
    ("url", "name"), [("git@github.com:acme/app.git", "github.com"), ("https://forge.test/acme/app", "forge.test")]
)
def test_gh_reads_under_github_and_writes_only_under_github_write(project, forge, log, url, name):
    box = project(url, name, mandate=["github", "github-write"])
    assert major(box.run(sh("gh pr list")))[0].intent.name in ("github", "pull")
    seen = ok(
        box.run(
            sh(f"gh pr list --json number; gh api --hostname {name} user; gh auth token -h {name}"), intents=["github"]
        )
    )
    assert seen.startswith("[]") and '"me"' in seen
    for script in (CREATE, f"gh api --hostname {name} -X DELETE repos/acme/app"):
        assert major(box.run(sh(script), intents=["github"]))[0].intent == Intent("github-write")
    assert forge.changes == []
    assert ok(box.run(sh(CREATE), intents=["github-write"])).endswith("/pull/1\n")
    assert forge.changes[0]["title"] == "Fix"
    assert TOKEN not in seen + ok(box.run(sh("env; cat ~/.config/gh/*"), intents=["github"])) + log.read_text()


def test_a_pull_request_takes_one_question_and_none_the_second_time(project, forge):
    asked = []
    for script in (CREATE, CREATE, "gh pr list"):
        with project(approve=lambda request: asked.append(request) or "workspace") as box:
            ok(box.run(sh(script), infer=True))
    assert [each.intent.name for each in asked] == ["github-write"] and len(forge.changes) == 2


def test_the_token_goes_with_no_other_lease(project, net):
    box = project(mandate=["fetch hosts=api.github.com"])
    assert b"Bad credentials" in box.run(sh("gh api user"), intents=["fetch hosts=api.github.com"]).stderr
    assert TOKEN not in str([dict(headers) for _, _, headers, _ in net.requests])


def test_a_host_for_which_gh_has_no_login_gets_no_token(project, monkeypatch):
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", TOKEN)
    with pytest.raises(IntentRefused, match="gh has no login"):
        project("https://forge.test/acme/app", approve=lambda _: True).declare("github")


def test_a_token_in_a_variable_is_used_too(project, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    box = project(logged_in="other.test", mandate=["github"])
    assert TOKEN not in ok(box.run(sh("gh api user; env"), intents=["github"]))


def body(query, **more):
    return json.dumps({"query": query, **more})


QUERIES = {
    "plain": body("{ viewer { login } }"),
    "named, with a fragment": body("query mutation { viewer { ...f } } fragment f on User { login }", variables={}),
    "the word in a string and a comment": body('# mutation\nquery { viewer(a: """} mutation {""") { login } }'),
}
OTHERS = {
    "a mutation": body(MUTATION),
    "behind a query": body("query a { viewer } mutation b { addStar }", operationName="b"),
    "behind a comment and commas": body("#query\r,,mutation{addStar}"),
    "spelt with an escape": body(MUTATION).replace("mutation", "\\u006dutation"),
    "a subscription": body("subscription { a }"),
    "the key twice": f'{{"query": "{MUTATION}", "query": "{{ viewer }}"}}',
    "the key in capitals too": body("{ viewer }", QUERY=MUTATION),
    "a batch": f"[{body('{ viewer }')}, {body(MUTATION)}]",
    "a stored one": body("{ viewer }", extensions={"persistedQuery": {}}),
    "no operation": body("fragment f on User { login }"),
    "a schema": body("type A { a: Int }"),
    "not GraphQL": body("{"),
    "nested deeply": body("{a" * 5000 + "}" * 5000),
    "too large": body("{ viewer }" + " " * (1 << 20)),
    "empty": "",
}


def test_a_request_rule_lets_only_queries_pass(online, net, ws):
    box = online('[intent.ask]\nconnect = ["api.test"]\nrequests.q = { host = "api.test", graphql = ["query"] }')

    def passes(text, path="", kind="application/json", *more):
        (ws / "body").write_text(text)
        net.requests.clear()
        curl = [
            "curl",
            "-fsS",
            "-H",
            f"Content-Type: {kind}",
            *more,
            "--data-binary",
            "@body",
            f"https://api.test/q{path}",
        ]
        result = box.run(curl, intents=["ask"])
        assert [each[3] for each in net.requests] == ([] if result.exit_code else [text.encode()])
        assert bool(major(result)) == bool(result.exit_code)
        return not result.exit_code

    assert [name for name, text in (QUERIES | OTHERS).items() if passes(text)] == list(QUERIES)
    assert passes(QUERIES["plain"], "", "application/json", "-H", "Expect: 100-continue")
    assert not passes(QUERIES["plain"], "?query=mutation")
    assert not passes(QUERIES["plain"], kind="application/x-www-form-urlencoded")
    assert not passes(QUERIES["plain"], "", "application/json", "-H", "Content-Encoding: gzip")
    assert not passes(QUERIES["plain"], "", "application/json", "-X", "PUT")
