"""A copy of a forbidden file is known by its name, and is forbidden with it."""

from tests.support import major, ok, sh

COPIES = """.prod.env.swp|.credentials.json.swo|.server.key.un~|.kubeconfig.kate-swp|#secrets.yaml#|#.env#|prod.env~
    |server.key.~2~|auth.json.bak|prod.env.bak.before-the-move|prod.env.2026-01-31|prod.env.txt|prod.env copy|app.jks.gz
    |credentials (1).json|credentials(2).json|credentials copy 2.json|credentials - Copy (3).json|token-2.json
    |Copy of secrets.toml|secrets.old.yaml|secrets_LOCAL_4711.yaml|.credentials (1).json.swp|deploy_key.orig
    |secrets.sync-conflict-20260131-101010-ABC.yml|.aws.bak/credentials|.ssh copy/config|.docker_old/config (1).json
    |.pip.conf.swp|a/.terraformrc.save.1"""
OTHERS = """notes (1).json|.app.py.swp|example.env.bak|secrets.py.orig|cacert.pem.1|kubeconfig.svg
    |kubeconfig_test.go|node_modules/a/prod.env.bak|.aws-1.2/index.js|credentials-schema.json"""


def readable(box, ws, names):
    for name in names:
        (ws / name).parent.mkdir(parents=True, exist_ok=True)
        (ws / name).write_text(f"{name}\n")
    return box.run(["cat", *names]).stdout.decode().splitlines()


def test_a_copy_of_a_secret_is_not_read(box, ws):
    copies, others = ([name.strip() for name in text.split("|")] for text in (COPIES, OTHERS))
    assert readable(box, ws, copies + others) == others


def test_a_copy_is_read_under_the_intent_that_its_denial_names(cage, ws):
    (ws / "credentials (1).json").write_text("S")
    with cage.sandbox(ws, mandate=["read-secret paths=**"]) as box:
        (denial,) = major(box.run(sh("cat cred*")))
        assert ok(box.run(sh("cat cred*"), intents=[denial.intent])) == "S"


def test_a_rotated_log_is_not_read(cage, ws):
    rotated = ["log.jsonl.1", "log.jsonl.2.gz", "log.jsonl-20260131", "log.jsonl-2026-01-31.zst", "log.1.jsonl"]
    with cage.sandbox(ws, log=ws / "log.jsonl") as box:
        assert readable(box, ws, [*rotated, "other.jsonl.1"]) == ["other.jsonl.1"]
        assert box.run(["rm", "log.jsonl.1"], intents=["edit paths=**"]).exit_code


def test_a_workspace_is_no_copy_of_a_forbidden_folder_beside_it(cage_under, top):
    (ws := top / "app.old").mkdir()
    with cage_under(f'[forbid.beside]\nread = ["{top}/app", "data"]').sandbox(ws) as box:
        assert readable(box, ws, ["a", "data.old/a", "data-2/a"]) == ["a", "data-2/a"]
