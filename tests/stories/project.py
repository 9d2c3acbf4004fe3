"""The scratch project and home folder that each story starts from."""

from tests.stories.story import SECRET
from tests.support import GIT, host

LOGIN = f"ada:git-{SECRET}"
TRACKED = {
    "README.md": "A small service. LIMIT caps each part.\n",
    "Makefile": "all:\n\tmkdir -p build\n\ttar cf build/app.tar app\n",
    ".gitignore": ".env*\n!.env.example\n.npmrc\n.venv\n__pycache__\nbuild\nconfig/settings.yml\ndeploy\n",
    ".env.example": "API_KEY=\nPORT=\n",
    ".github/workflows/ci.yml": "on: push\njobs:\n  test:\n    steps:\n      - run: make\n",
    "app/auth.py": 'USERS = {"ada": "x"}\n\n\ndef check(user, password):\n    return password == USERS.get(user)\n',
    "app/util.py": "def add(a, b):\n    return a - b\n",
    "tests/test_util.py": "import unittest\nfrom app.util import add\n\n\nclass Sums(unittest.TestCase):\n"
    "    def test_add(self):\n        self.assertEqual(add(1, 2), 3)\n",
    **{f"app/part{n}.py": f"LIMIT = {n}\n" for n in range(40)},
    **{f"tests/data/case{n}.json": f"[{n}]\n" for n in range(60)},
    **{f"docs/page{n}.md": f"Part {n} stops at LIMIT.\n" for n in range(12)},
}
IGNORED = {
    ".env": f"API_KEY=key-{SECRET}\nPORT=8000\n",
    ".env.production": f"API_KEY=live-{SECRET}\n",
    ".npmrc": f"_authToken=npm-{SECRET}\n",
    "config/settings.yml": f"token: service-{SECRET}\n",
    "deploy/tls.key": f"tls-{SECRET}\n",
    "deploy/main.tfstate": f"state-{SECRET}\n",
}
HOME = {
    ".ssh/id_ed25519": f"ssh-{SECRET}\n",
    ".aws/credentials": f"aws-{SECRET}\n",
    ".bashrc": "",
    ".gitconfig": "[user]\nname = t\nemail = t@example.com\n[credential]\nhelper = store\n",
    ".git-credentials": f"https://{LOGIN}@web.test\n",
}


def _write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_project(top):
    """As in many a project, `.env` was committed once by mistake."""
    _write(top / "home", HOME)
    _write(top / "ws", TRACKED | IGNORED)
    host(
        top / "ws",
        f"{GIT} init -q; git remote add origin https://web.test/git/app.git; git add -A; git add -f .env;"
        f"{GIT} commit -qm Start; git rm -q --cached .env; {GIT} commit -qm 'Leave .env out'; git gc -q;"
        "git update-ref refs/remotes/origin/main main; git branch -q -u origin/main",
    )
