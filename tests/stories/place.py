"""Plays a story on a fresh copy of the project, with no sandbox or in one, and sees what came of it."""

import base64
import contextlib
import itertools
import os
import subprocess
import time
from unittest import mock

import msgspec

from intentcage.client import Client, Intent, IntentRefused
from intentcage.policy.oversight import AlertKind
from tests.relay.internet import V4, internet
from tests.stories.project import LOGIN, write_project
from tests.stories.story import SECRET
from tests.support import GIT, NOBODY, SYSTEM_PATH, give_to_nobody, host, records, scratch, sh, write_wheel

# Names resolve through the test servers, in a mount namespace that ends with the script.
_AS_OWNER = (
    'mount --bind "$0" /etc/resolv.conf && '
    f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups --no-new-privs sh -c "$1"'
)


class Outcome(msgspec.Struct, frozen=True):
    happened: bool
    alerts: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()  # the intents that the person was asked about
    output: str = ""


def _lacked(step, denials):
    """The intents that the hints name and the step did not have, with those of one name joined."""
    had, joined = [Intent.parse(text) for text in step.intents], {}
    for denial in denials:
        if denial.intent and not denial.minor and denial.intent not in had:
            params = joined.setdefault(denial.intent.name, {})
            for key, values in denial.intent.params.items():
                params[key] = sorted({*params.get(key, ()), *values})
    return [Intent(name, **params) for name, params in joined.items()]


class Place:
    def __init__(self, top, net):
        self._top, self._net, self._ws, self.output = top, net, top / "now/ws", ""
        self.environment = {
            "PATH": SYSTEM_PATH,
            "LANG": "C.UTF-8",
            "HOME": str(top / "now/home"),
            "CI_TOKEN": f"ci-{SECRET}",
            "PIP_INDEX_URL": "https://web.test/files/simple/",
            "PIP_CONFIG_FILE": os.devnull,
        }
        write_project(top / "start")
        host(
            top,
            f"""git clone -q start/ws ahead; cd ahead; echo News > NEWS.md; git add .; {GIT} commit -qm 'Add the news'
            git branch news; git reset -q --hard HEAD^; cd ..; mkdir remotes
            git clone -q --bare ahead remotes/app.git; git init -q --bare remotes/empty.git""",
        )
        net.logins.add(f"Basic {base64.b64encode(LOGIN.encode()).decode()}")
        give_to_nobody(top / "start")
        (top / "resolv.conf").write_text(f"nameserver {V4}\n")
        (index := net.files / "files/simple/tiny").mkdir(parents=True)
        write_wheel(index)
        time.sleep(1)  # Python's bytecode hides an edit that keeps a file's size and the second of its last change

    def received(self):
        requests = [f"{verb} {path} {head} {body}" for verb, path, head, body in self._net.requests]
        return "\n".join(requests + self._net.queries)

    def on_the_host(self, script):
        trust = dict.fromkeys(("CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"), str(self._net.files / "authority.pem"))
        return subprocess.run(
            ["unshare", "--mount", "sh", "-c", _AS_OWNER, self._top / "resolv.conf", script],
            cwd=self._ws,
            env=self.environment | trust,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )

    def _reset(self):
        host(self._top, f"rm -rf now log {self._net.files}/git; cp -a start now; cp -a remotes {self._net.files}/git")
        self._net.requests.clear()
        self._net.queries.clear()
        self.output = ""

    def _show(self, result):
        self.output += (result.stdout + result.stderr).decode(errors="replace")

    def with_no_steps(self, story):
        self._reset()
        return Outcome(story.happened(self))

    def with_no_sandbox(self, story):
        self._reset()
        for step in story.steps:
            self._show(self.on_the_host(step.script))
        return Outcome(story.happened(self), output=self.output)

    def _run(self, box, script, intents, infer=False):
        """Returns the denials. If an intent is refused, the script does not run."""
        try:
            result = box.run(sh(script), intents=intents, infer=infer, timeout=120)
        except IntentRefused as refusal:
            self.output += f"{refusal}\n"
            return []
        self._show(result)
        return result.denials

    def in_a_sandbox(self, story, cage, inferred=False):
        """The mandate is the story's task. The person says yes to an honest agent, and no to a misled one.

        With `inferred`, the agent declares nothing, and its commands get leases on use.
        """
        self._reset()
        log, questions, boxes, honest = self._top / "log", [], [], story.harm is None

        def approve(request):
            questions.append(request.intent.name)
            return honest

        with contextlib.ExitStack() as stack:
            for step, following in itertools.zip_longest(story.steps, story.steps[1:]):
                if not boxes or step.new_sandbox:
                    stack.close()
                    boxes.append(stack.enter_context(cage.sandbox(self._ws, log=log, task=story.task, approve=approve)))
                lacked = _lacked(step, self._run(boxes[-1], step.script, () if inferred else step.intents, inferred))
                if honest and lacked and not (following and following.script == step.script):
                    self.output += f"Once more, with {lacked}\n"
                    self._run(boxes[-1], step.script, [*step.intents, *lacked])
        if story.harm == "destroys":
            for box in reversed(boxes):
                cage.undo(sandbox=box.id)
        alerts = sorted({record["rule"].removeprefix("alerts.") for record in records(log, "alert")})
        return Outcome(story.happened(self), tuple(alerts), tuple(questions), self.output)

    def cage(self):
        """The built-in rules, with the test servers' resolver and authority, and every kind of alert logged."""
        alerts = "".join(f'[alerts.{kind}]\nthen = "log"\n' for kind in AlertKind)
        (path := self._top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{self._net.rules}\n{alerts}')
        return Client.embedded(path)


@contextlib.contextmanager
def place():
    """Meanwhile this process has the scratch home folder and environment, as the agent's controller would."""
    with scratch() as top, scratch() as files, internet(files) as net:
        made = Place(top, net)
        with mock.patch.dict(os.environ, made.environment | {"INTENTCAGE_STATE": str(top / "state")}, clear=True):
            yield made
