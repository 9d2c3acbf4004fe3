"""What package managers and builds are found to need, given the project's files."""

import pytest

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
COMPILED = {
    "Cargo.toml": '[workspace]\nmembers = ["member"]\n',
    "member/Cargo.toml": '[package]\nname = "member"\n',
    "target/x": "",
    "go.mod": "module example.test/tool/v2\n",
    "cmd/serve/main.go": "",
    "uses/go.mod": "module uses\nrequire example.test/word v1.0.0\n",
    "java/pom.xml": "<project><modules><module>a</module></modules></project>",
    "made/CMakeCache.txt": "CMAKE_INSTALL_PREFIX:PATH=/usr/local\n",
    "CMakePresets.json": {
        "configurePresets": [
            {"name": "base", "binaryDir": "${sourceDir}/o/${presetName}"},
            {"name": "dev", "inherits": "base"},
        ],
        "buildPresets": [{"name": "all", "configurePreset": "dev"}],
    },
}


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
        ("python3 -m venv .venv", "INSTALL? .venv"),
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
        ("uv run --with left pytest -q", "INSTALL? BUILD uv.lock .venv"),
        ("poetry run touch src/a.py", "src/a.py"),
        ("uvx ruff@0.5 check --fix src/a.py", "INSTALL?"),
        ("uv init tool", "tool pyproject.toml"),
        ("python -m build", "INSTALL? BUILD build dist *.egg-info src/*.egg-info app-*"),
        ("pytest --cov --cov-report xml:r.xml", "BUILD .coverage.* .coverage r.xml"),
    ],
)
def test_a_python_project_gets_its_environment_and_manifests(needs, put, command, expected):
    put(PYTHON)
    assert needs(command) == set(expected.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cd member && cargo +stable test -- --fix", "BUILD INSTALL? target Cargo.lock"),
        ("cargo build --offline --target-dir t", "BUILD t* Cargo.lock"),
        ("cd member && cargo add left", "INSTALL BUILD Cargo.lock Cargo.toml member/Cargo.toml"),
        ("cargo update", "INSTALL BUILD Cargo.lock"),
        ("cargo fmt", ""),
        ("cargo new more", "more Cargo.toml"),
        ("go build", "BUILD tool tool-go-tmp-umask"),
        ("go build ./cmd/serve", "BUILD serve serve-go-tmp-umask"),
        ("go build -ldflags '-s -w' -o=bin/ ./...", "BUILD bin"),
        ("go test -coverprofile=c.out ./... && go vet ./...", "BUILD c.out"),
        ("go -C uses run .", "BUILD INSTALL? uses/go.sum"),
        ("cd cmd && go mod tidy", "INSTALL BUILD go.mod go.sum"),
        ("mkdir n && cd n && go mod init n", "n"),
        ("go generate ./cmd/...", "BUILD"),
        ("./mvnw -q -DskipTests package", "BUILD INSTALL? target"),
        ("mvn -o -f java/pom.xml spotless:apply", "BUILD java/**/target"),
        ("cmake -S . -B b -DCMAKE_INSTALL_PREFIX=p && cmake --build b -j 2 && cmake --install b", "BUILD b p"),
        ("mkdir b && cd b && cmake .. && make && ctest", "BUILD b"),
        ("cmake --install made --prefix stage", "BUILD made stage"),
        ("make -C made install", "BUILD made"),
        ("ctest --test-dir made", "BUILD made"),
        ("cmake --build --preset all", "BUILD o/dev"),
        ("cc -MMD -pthread -c a.c -o x/a.o", "x/a.o x/a.d"),
    ],
)
def test_a_compiled_project_gets_its_outputs_and_may_download(needs, put, command, expected):
    put(COMPILED)
    assert needs(command) == set(expected.split())


def test_a_crate_with_no_dependencies_gets_no_network(needs, put):
    put({"Cargo.toml": '[package]\nname = "app"\n[dependencies]\n'})
    assert needs("cargo run") == {"BUILD", "target*", "Cargo.lock"}
