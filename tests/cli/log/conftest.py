import contextlib
import types

import pytest

from intentcage.client import Intent, IntentRefused
from tests import people, support
from tests.people import OWNER
from tests.relay.internet import internet
from tests.support import GIT, eventually, host, ok, sh

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold"
TRACE = "00-" + "ab" * 16 + "-" + "cd" * 8 + "-01"


@pytest.fixture(scope="session")
def day():
    """A daemon on which a plain user's session of three sandboxes has worked, and another's beside it."""
    with contextlib.ExitStack() as stack:
        top = stack.enter_context(support.scratch())
        (ws := top / "ws").mkdir()
        host(
            ws,
            f"printf 'one\\ntwo\\n' > parser.py; echo a > old; echo b > gone; echo c > same; echo KEY=1 > .env; {GIT} init -q",
        )
        host(ws, f"head -c 50000 /dev/zero > data; chown -R {OWNER} .")
        with internet(top) as net:
            rules = f'{net.rules}[intent.tag]\nwrite = ["tag"]\napproval = true\n[alerts.denials]\ncount = 2\n'
            rules += '[intent.api]\nconnect = ["api.test"]\nrequests.r = { host = "api.test", methods = ["GET"] }\n'
            served = stack.enter_context(people.services(top, ws))(rules)
            owner = served.user(OWNER)
            options = {"session": "fix", "task": "Fix the parser, as http://web.test/guide says."}
            with contextlib.closing(owner.sandbox(ws, **options)) as box:
                script = 'sed -i s/two/three/ parser.py; mv old new; rm gone; : >> same; echo "$0" > "$0"; mkdir node_modules; : > node_modules/x'
                ok(box.run([*sh(script), MARKUP], intents=[Intent("edit", paths="**", why=MARKUP)], trace=TRACE))
                box.run(sh("touch denied; cat .env; curl -s http://other.test; unshare -U true"))
            with contextlib.closing(owner.sandbox(ws, **options, mandate=["fetch hosts=web.test"])) as box:
                ok(
                    box.run(
                        ["curl", "-s", "--data-binary", "@data", "http://web.test/"], intents=["fetch hosts=web.test"]
                    )
                )
                ok(box.run(["curl", "-s", "http://api.test/"], intents=["api"]))
                asking = served.pool.submit(box.declare, Intent("tag", why=MARKUP))
                served.root.answer(eventually(served.root.requests)[0].id, False)
                with pytest.raises(IntentRefused):
                    asking.result()
            with contextlib.closing(owner.sandbox(ws, **options, mandate=["read-secret paths=.env"])) as box:
                ok(box.run(sh("cat .env > copy"), intents=["read-secret paths=.env", "edit paths=copy"]))
            served.root.sandbox(ws, session="other").close()
            served.root.log(sign=True)
        yield types.SimpleNamespace(served=served, ws=ws, env={"INTENTCAGE_SOCKET": str(served.socket)})
