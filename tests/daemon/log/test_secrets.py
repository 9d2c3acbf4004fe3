"""No token reaches a log, a list or a question, and an embedded daemon leaves a record."""

import os
import time

import pytest

from intentcage.adapters.runner import Runner
from intentcage.client import Intent, describe
from intentcage.daemon.log import archive, file
from intentcage.daemon.log.log import Log
from intentcage.protocol.log.records import AnswerForgotten
from intentcage.protocol.redaction import REDACTED, redacted, redacted_query, redacted_words
from tests.daemon.leases.test_approvals import saying
from tests.support import eventually, ok, records, sh

TOKEN = "madeUp0123456789madeUp"
EMBEDDED = {"INTENTCAGE_SOCKET": ""}


@pytest.mark.parametrize(
    "line",
    [
        "curl -H 'Authorization: Bearer {}' https://web.test/",
        'curl -H "authorization:Basic {}"',
        "curl -H 'Authorization: {}'",
        "curl -H 'X-Api-Key: {}'",
        "curl -H 'PRIVATE-TOKEN: {}'",
        "curl -H 'Cookie: {}'",
        "curl -u me:{} https://web.test/",
        "curl --user=me:{}",
        "curl --oauth2-bearer {}",
        "git clone https://me:{}@web.test/a.git",
        "git clone https://{}@web.test/a.git",
        "psql postgres://:{}@db.test/a",
        "curl 'https://web.test/?token={}&page=2'",
        "curl 'https://web.test/?a=1&key={}'",
        "API_KEY={} make; ls",
        "export AWS_SECRET_ACCESS_KEY='{}'",
        "PGPASSWORD={} psql",
        "tool --password {} --verbose",
        "tool --api-key={}",
        """curl -d '{{"password": "{}"}}'""",
        "npm config set //web.test/:_authToken={}",
        "echo '//web.test/:_authToken = {}' >> .npmrc",
        "cat > credentials <<E\naws_secret_access_key = {}\nE",
        "echo 'npmAuthToken: {}'",
        "echo _authToken {}",
        "SECRET_KEY_BASE={} rails s",
        "cargo login {}",
    ],
)
def test_a_token_is_known_by_its_place(line):
    assert redacted(line.format(TOKEN)) == line.format(REDACTED)


@pytest.mark.parametrize(
    "line",
    [
        "npm config set //web.test/:_authToken {}",
        "npm set '//web.test/:_auth' '{}'",
        "yarn config set --home npmAuthToken {}",
        "aws configure set aws_secret_access_key {} --profile a",
        "aws configure set profile.a.aws_session_token {}",
        "git config --global github.token {}",
        "poetry config pypi-token.pypi {}",
        "poetry config http-basic.ours me {}",
        "docker login -u me -p {} web.test",
        "/usr/bin/podman login web.test -p{}",
        "az login --service-principal -u me -p={}",
        "echo {} | docker login -u me --password-stdin",
        "gh auth login --with-token <<< '{}'",
        "gh secret set A --body {}",
        "sshpass -p {} ssh web.test",
        "mysql -P3306 -p{} shop",
        "redis-cli -h db.test -a {} ping",
        "openssl rsa -passin pass:{}",
        "keytool -list -storepass {}",
        "skopeo copy --dest-creds me:{}",
        "echo machine web.test login me password {}",
        "DB_PASS={} make",
    ],
)
def test_even_a_plain_word_is_known_by_its_program(line):
    assert redacted(line.format("quince")) == line.format(REDACTED)
    if not {"|", "<<<"}.intersection(line.split()):
        assert redacted_words(line.format("quince").split()) == line.format(REDACTED).split()


@pytest.mark.parametrize(
    "token", ["ghp_" + TOKEN, "sk-ant-" + TOKEN, "xoxb-" + TOKEN, "AKIA" + "A" * 16, f"eyJ{TOKEN}.{TOKEN}.{TOKEN}"]
)
def test_a_token_is_known_by_its_shape(token):
    assert redacted(f"echo {token} > a") == f"echo {REDACTED} > a"


@pytest.mark.parametrize(
    "line",
    [
        "git checkout 0123456789abcdef0123456789abcdef01234567",
        "git push -u origin main:main",
        "git clone ssh://git@web.test:22/a.git git@web.test:a.git",
        "curl https://web.test:8443/@scope/a?page=2",
        'curl -H "Authorization: Bearer $API_KEY"',
        "docker run -u 1000:1000 image",
        "tool --max-tokens=100 --password-stdin --token --verbose",
        "grep -r token src; cat secret.txt",
        "pip install scikit-learn task-runner-with-a-very-long-name",
        "TOKEN=$(cat .env) make",
        "TOKEN=`cat .env` make",
        "token= rm -r src",
        "env -u GH_TOKEN rm -r src",
        "grep _authToken .npmrc; grep -r api_key src/version2/handlers",
        "docker login web.test && mkdir -p src",
        "mysql -p shop",
        "git commit -m 'Fix the token: it expired'",
        "csrf_token = sha256(request.body)",
        "npm config set registry https://web.test/",
    ],
)
def test_what_is_no_token_stays(line):
    assert redacted(line) == line


@pytest.mark.parametrize("joint", [";", " ", "&&", "|", "\n", ">", "$(", "`"])
def test_a_command_cannot_hide_behind_a_token(joint):
    for before in ("token=x", "Authorization: Bearer x", "--password x", "://a:x"):
        assert redacted(f"{before}{joint}rm -r src@").endswith(f"{joint}rm -r src@")


def test_words_stay_words_and_known_values_go_whatever_they_look_like():
    words = ["tool", "--token", TOKEN, "-u", f"me:{TOKEN}", "", "a plain value", "://a:b", "c@d"]
    assert redacted_words(words, ["plain", "plain value"]) == [
        *["tool", "--token", REDACTED, "-u", f"me:{REDACTED}", "", f"a {REDACTED}", "://a:b", "c@d"]
    ]


@pytest.mark.parametrize(
    "piece", ["://a:", "https://", "-u ", "eyJ", "sk-", "bearer ", "token", " ", "login ", "set ", "echo a|"]
)
def test_the_longest_command_line_is_redacted_in_bounded_time(piece):
    began = time.process_time()
    redacted(piece * ((2 << 20) // len(piece)))
    assert time.process_time() - began < 10


def test_the_command_gets_its_token_and_nothing_else_does(top, service, cli, ws, log, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    daemon, person, known = service(), saying(True), "correct-horse"
    box = daemon.root.sandbox(ws, log=log, approve=person, task=f"Use https://web.test/?token={TOKEN}")
    intents = [Intent("edit", paths=["a"], why=f"{known} token={TOKEN}"), "read-secret paths=.env"]
    command = box.spawn(sh(f"echo token={TOKEN} {known} | tee a; read line; :"), intents=intents, secrets=[known])
    assert command.stdout.readline().decode() == f"token={TOKEN} {known}\n"
    env = {"INTENTCAGE_SOCKET": str(daemon.socket)}
    seen = {"ps": repr(daemon.root.sandboxes()), "question": describe(person.asked[0])}
    ok(command.communicate(b"\n"))
    seen |= {"history": repr(box.changes()), "log": log.read_text(), "daemon": daemon.log.read_text()}
    for name, text in seen.items():
        assert f"echo token={REDACTED} {REDACTED}" in text, name
    kept = [path.read_text(errors="replace") for path in (top / "state").rglob("*") if path.is_file()]
    for text in (*seen.values(), *kept, cli("changes", env=env).stdout):
        assert TOKEN not in text and known not in text


def test_a_login_in_the_words_of_a_command_stays_out_of_the_log(cage, ws, log):
    with cage.sandbox(ws, log=log) as box:
        assert "quince" in ok(box.run(["echo", "docker", "login", "-p", "quince"]))
    assert records(log, "command.started")[0]["argv"] == ["echo", "docker", "login", "-p", REDACTED]


def test_an_adapters_secrets_stay_out_of_the_log(cage, ws, log):
    with Runner(ws, cage=cage, log=log, secrets=["correct-horse"]) as runner:
        runner.run("echo correct-horse battery")
    assert f"echo {REDACTED} battery" in log.read_text() and "correct-horse" not in log.read_text()


def test_an_embedded_run_leaves_a_record_that_a_plain_log_command_reads(cli, top, log):
    env, default = {**EMBEDDED, "INTENTCAGE_STATE": str(top / "state")}, top / "state/log/decisions.jsonl"
    cli("run", "--log", log, "--", "touch", "elsewhere", env=env)
    cli("run", "--", "touch", "here", env=env)
    shown = cli("log", env=env).stdout
    assert "touch here" in shown and "elsewhere" not in shown
    assert default.stat().st_mode & 0o077 == 0
    assert cli("log", "verify", env=env).stdout.startswith("intact")


def test_the_default_log_keeps_its_earlier_files_compressed_with_one_chain(cli, top, monkeypatch):
    monkeypatch.setattr(file, "LARGEST_OWN", 2000)
    default, named = top / "state/log/decisions.jsonl", top / "named.jsonl"
    files = [file.LogFile.bounded(str(default)), file.LogFile.bounded(str(default)), file.LogFile.open(str(named))]
    logs = list(map(Log, files))
    for number in range(100):
        for each in logs:
            each.write(AnswerForgotten(str(number), "/ws", "fetch"), 0)
    for each in files:
        each.close()
    eventually(lambda: len([path for path in default.parent.iterdir() if path.suffix != ".gz"]) == 2)
    assert (
        len(
            cli(
                "log", "--since", "1h", "--json", env={**EMBEDDED, "INTENTCAGE_STATE": str(top / "state")}
            ).stdout.splitlines()
        )
        == 200
    )
    assert max(path.stat().st_size for path in default.parent.iterdir()) < 3000
    assert (records(default)[-1]["seq"], len(records(named))) == (200, 100)
    verdict = cli("log", "verify", env={**EMBEDDED, "INTENTCAGE_STATE": str(top / "state")}).stdout
    assert verdict.startswith("intact: 200 records, 1 to 200")


def test_earlier_files_go_by_age_and_by_size(top, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BYTES", 2500)
    for number, days in enumerate((1, 1, 40, 1)):
        (path := top / f"log-{number}.gz").write_bytes(bytes(1000 if days == 1 else 1))
        os.utime(path, (0, time.time() - days * 86400))
    (top / "log.1").write_text("the latest")
    archive.put_aside(str(top / "log.1"), str(top / "log"))
    eventually(lambda: len(os.listdir(top)) == 3 and all(name.endswith(".gz") for name in os.listdir(top)))
    assert {"log-1.gz", "log-3.gz"} < set(os.listdir(top))


@pytest.mark.parametrize(
    ("query", "logged"),
    [
        ("q=left+pad&page=2&service=git-upload-pack", None),
        ("a=1&access_token=abc&X-Amz-Signature=0f&b=2", "a=1&access_token=[redacted]&X-Amz-Signature=[redacted]&b=2"),
        ("id=Zm9vYmFyYmF6cXV4MTIzNDU2Nzg5MA==&b", "id=[redacted]&b"),
    ],
)
def test_a_query_is_logged_without_its_secrets(query, logged):
    assert redacted_query(query) == (logged or query)
