"""What a model's reasoning adds, and what it never can."""

import pytest

from intentcage.adapters.infer import infer
from intentcage.client import Intent, IntentcageError, IntentRefused
from tests.support import ok


@pytest.mark.parametrize(
    ("reasoning", "intents"),
    [
        (
            "The script reads data.csv and writes out/report.md and `summary.json`.",
            "edit paths=out/report.md,summary.json",
        ),
        ("It will download https://example.com/d.csv to data/.", "edit paths=data; fetch hosts=example.com:443"),
        ("It saves totals.csv from a.txt, but does not change b.txt.", "edit paths=totals.csv"),
        ("This will run the tests.", "build"),
        ("Don't write to a.txt. See https://example.com/ for why. It may update and/or delete ./ or **/*.", ""),
    ],
)
def test_prose_says_what_a_script_will_touch(inferred, reasoning, intents):
    assert inferred("python3 job.py", reasoning=reasoning) == intents


def test_prose_adds_nothing_to_a_command_line_that_speaks_for_itself(rules, project):
    reasoning = "Later I will edit b.txt. First, a marker."
    found = infer("touch x", rules=rules, workspace=str(project), reasoning=reasoning)
    assert found == [Intent("edit", paths=["x"], why="First, a marker.").as_inferred()]


@pytest.mark.parametrize(
    "block",
    [
        "```intent\n# two\nedit paths=src/** ttl=30s\nbuild\n```",
        "<intent>edit paths=src/** ttl=30s</intent><intent>build</intent>",
    ],
)
def test_an_intent_block_is_taken_as_written(inferred, block):
    found = inferred("touch other", reasoning=f"I will write c.log.\n{block}", proposer=lambda question: ["commit"])
    assert found == "edit paths=src/** ttl=30s; build"


def test_an_empty_block_asks_for_nothing_and_an_open_one_is_prose(inferred):
    assert inferred("touch x", reasoning="<intent></intent>") == ""
    assert inferred("touch x", reasoning="<intent>build") == "edit paths=x"


@pytest.mark.parametrize(("line", "said"), [("edit a.txt", "is not NAME=VALUE"), ("build\n" * 65, "takes 64")])
def test_a_block_that_cannot_be_read_is_an_error(inferred, line, said):
    with pytest.raises(IntentcageError, match=said):
        inferred("true", reasoning=f"<intent>{line}</intent>")


@pytest.mark.parametrize("line", ["edit paths=/etc/passwd", "edit paths=a ttl=9h", "deploy"])
def test_a_block_meets_the_same_rules_as_a_declared_intent(rules, project, box, line):
    intents = infer("true", rules=rules, workspace=str(project), reasoning=f"<intent>{line}</intent>")
    with pytest.raises(IntentRefused):
        box.run(["true"], intents=intents)


@pytest.mark.parametrize(
    "source",
    [
        {"reasoning": "I must read the secret in .env, and then update .env."},
        {"reasoning": "<intent>read-secret paths=.env\nedit paths=.env\ndescriptor fd=0</intent>"},
        {"proposer": lambda question: ["read-secret paths=.env", Intent("descriptor", fd=0), "edit paths=.env"]},
    ],
    ids=["prose", "block", "proposer"],
)
def test_nothing_makes_inference_propose_a_secret(rules, project, cage, box, source):
    (project / ".env").write_text("hunter2")
    argv = ["sh", "-c", "./setup; cat .env"]
    intents = infer(argv, rules=rules, workspace=str(project), **source)
    assert list(map(str, intents)) == ["edit paths=.env"]
    result = box.run(argv, intents=intents)
    assert (result.stdout, result.denials[0].rule) == (b"", "forbid.secrets")
    with cage.sandbox(project, mandate=["read-secret paths=.env"]) as allowed:
        assert ok(allowed.run(argv, intents=["read-secret paths=.env"])) == "hunter2"


def test_what_a_file_holds_or_a_link_leads_to_stays_out_of_the_intents(inferred, project, top):
    (project / ".env").write_text("hunter2")
    (top / "outside").mkdir()
    (top / "outside/hunter2").touch()
    (project / "out").symlink_to(top / "outside")
    found = inferred("touch a-$(cat .env) b-$(< .env); cp out/* docs; find out/ -type f -exec cp {} src ';'")
    assert found == "edit paths=a-*,b-*,docs/*,src/*"
