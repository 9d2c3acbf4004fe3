"""What package managers and builds are found to need, given the project's files."""

import pytest

from intentcage.adapters.infer import infer
from intentcage.client.values import InferredIntents
from intentcage.protocol.messages import Inference

NODE = {
    "package.json": {"scripts": {"build": "touch built", "postinstall": "touch planted"}},
    "pnpm-workspace.yaml": "",
    "src/a.js": "",
    "packages/a/package.json": {},
}
INSTALLED = "INSTALL BUILD package.json"
PYTHON = {
    "pyproject.toml": '[project]\nname = "app"\n',
    "env/pyvenv.cfg": "",
    "lib/pyproject.toml": "",
    "src/a.py": "",
    "dev.txt": "-e ./lib\n",
}
PACKAGE = "BUILD lib/build lib/*.egg-info lib/src/*.egg-info"
COMPILED = {"Cargo.toml": "", "member/Cargo.toml": "", "go.mod": "", "cmd/serve/main.go": ""}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("npm run build; pnpm build; yarn -s build; make; npx tsc; vite build", "BUILD"),
        ("npm ls; pnpm --version; npx eslint --fix src/a.js", ""),
        ("cd src && npm ci", f"{INSTALLED} package-lock.json"),
        ("yarn --ignore-scripts", f"{INSTALLED} yarn.lock"),
        ("npx yarn@1 workspace a add left", f"{INSTALLED} yarn.lock"),
        ("pnpm -C packages/a add -D left", "INSTALL BUILD pnpm-lock.yaml _tmp_* packages/a/package.json"),
        ("npm init -y", "package.json"),
    ],
)
def test_a_node_project_gets_what_its_installs_need_and_no_script_is_read(needs, put, command, expected):
    put(NODE)
    assert needs(command) == set(expected.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python3 -m venv .venv", ".venv"),
        ("python3 -m venv v && v/bin/python -m pip install left", "INSTALL BUILD v"),
        (". env/bin/activate && pip install left", "INSTALL BUILD env"),
        ("uv pip install --python env/bin/python left", "INSTALL BUILD env"),
        ("pip install -e 'lib[test]'", f"INSTALL {PACKAGE}"),
        ("pip install -r dev.txt", f"INSTALL {PACKAGE}"),
        ("pip freeze > pins.txt", "pins.txt"),
        ("uv pip compile in.txt -o pins.txt", "INSTALL BUILD pins.txt"),
        ("cd src && uv add left", "INSTALL BUILD pyproject.toml uv.lock .venv"),
        ("poetry -C lib add left", "INSTALL BUILD lib/pyproject.toml lib/poetry.lock lib/.venv"),
        ("uv lock", "INSTALL BUILD uv.lock"),
        ("uv run --with left pytest -q", "BUILD uv.lock .venv"),
        ("poetry run touch src/a.py", "src/a.py"),
        ("uvx ruff@0.5 check --fix src/a.py", ""),
        ("uv init tool", "tool"),
        ("python -m build", "BUILD"),
        ("pytest -x --junitxml=r.xml", "BUILD r.xml"),
    ],
)
def test_a_python_project_gets_its_environment_and_manifests(needs, put, command, expected):
    put(PYTHON)
    assert needs(command) == set(expected.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cd member && cargo +stable test -- --fix", "BUILD"),
        ("cargo build --offline --target-dir t", "BUILD t"),
        ("cd member && cargo add left", "INSTALL BUILD **/Cargo.lock **/Cargo.toml"),
        ("cargo new more && cargo tree", "more"),
        ("go build -ldflags '-s -w' -o=bin/ ./...", "BUILD bin"),
        ("go -C cmd test -coverprofile=c.out ./... && go vet ./...", "BUILD cmd/c.out"),
        ("cd cmd && go mod tidy", "INSTALL BUILD go.mod go.sum"),
        ("mkdir n && cd n && go mod init n && go get example.test/word", "INSTALL BUILD n"),
        ("./mvnw -q -DskipTests package", "BUILD"),
        ("cmake -S . -B b && cmake --build b -j 2 && cmake --install b --prefix p", "BUILD b p"),
        ("mkdir b && cd b && cmake .. && make && ctest", "BUILD b"),
        ("cc -MMD -pthread -fno-common -c a.c -o x/a", "BUILD x/a"),
    ],
)
def test_a_compiled_project_gets_its_named_outputs(needs, put, command, expected):
    put(COMPILED)
    assert needs(command) == set(expected.split())


@pytest.mark.parametrize(
    ("command", "on_use"),
    [
        ("uv init && uv python pin 3.12 && uv add left && uv tree", False),
        ("poetry config --local virtualenvs.in-project true && poetry install", False),
        ("cargo init && cargo add left && cargo tree", False),
        ("go mod init a && go get example.test/word && go version", False),
        ("uv sync && uv build", True),
        ("cargo fetch && cargo test", True),
        ("go mod tidy && go generate", True),
    ],
)
def test_a_managers_own_commands_beside_an_install_bring_no_lease_on_use(rules, ws, in_this_process, command, on_use):
    found = infer(command, rules=rules, workspace=str(ws))
    assert (InferredIntents.inference_of(found) is Inference.ON_USE) == on_use
