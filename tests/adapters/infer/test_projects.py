"""What package managers, builds and formatters are found to need, given the project's files."""

import pytest

NODE = {
    "package.json": {
        "workspaces": ["packages/*"],
        "scripts": {
            "prebuild": "rimraf 'lib/**/*.map'",
            "build": "tsc",
            "postbuild": "cp a.txt $npm_package_version.txt",
            "format": "prettier --write 'src/**/*.{js,ts}'",
            "unquoted": "prettier -w src/**/*.{css,md}",
            "lint": "eslint src/a.js",
            "test": "node --test",
            "start": "touch started",
            "all": "run-s note:* && npm start",
            "note:one": "touch one",
            "note:two": "cross-env TO=two sh scripts/note.sh",
            "circle": "touch round && npm run circle",
            "codegen": "mystery",
            "format:check": "mystery",
            "stamp": "node scripts/stamp.js",
            "deploy": "curl https://example.com/up; mystery https://example.org; git push",
            "prepare": "touch prepared",
        },
        "version": "1.2",
    },
    "tsconfig.json": '{"extends": "./conf/base", /* why */ "include": ["src/**/*"], // more\n}',
    "conf/base.json": {"compilerOptions": {"outDir": "../out"}},
    "scripts/note.sh": 'echo > "$TO"',
    "scripts/stamp.js": "require('fs').writeFileSync('stamp.txt', '')",
    "src/a.js": "",
    "node_modules/.bin/eslint": "",
    "packages/a/package.json": {"name": "@team/a", "scripts": {"mark": "touch m"}},
    "packages/b/package.json": {"name": "b", "scripts": {"mark": "touch m"}},
    "packages/b/tsconfig.json": {"include": ["src"]},
    "packages/b/src/b.ts": "",
    "web/package.json": {"scripts": {"build": "vite build"}},
    "web/vite.config.ts": "export default { build: { outDir: 'site' } }",
}
INSTALLED = "INSTALL BUILD package.json"
PYTHON = {
    "pyproject.toml": '[project]\nname = "app"\n',
    "env/pyvenv.cfg": "",
    "lib/pyproject.toml": "[tool.ruff]\nfix = true\n",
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
        ("npm run build", "BUILD lib/**/*.map out 1.2.txt"),
        ("pnpm build", "BUILD lib/**/*.map out 1.2.txt"),
        ("yarn -s format", "src/**/*.js src/**/*.ts"),
        ("cd src && npm run --silent format", "src/**/*.js src/**/*.ts"),
        ("npm run unquoted", "src/**/*.css src/**/*.md"),
        ("npm run lint", ""),
        ("npm run lint -- --fix", "src/a.js"),
        ("pnpm run lint --fix", "src/a.js"),
        ("npm test", "BUILD"),
        ("npm run all", "one two started"),
        ("npm run circle", "round"),
        ("npm run codegen", "BUILD **"),
        ("npm run format:check", "BUILD"),
        ("npm run stamp", "BUILD stamp.txt"),
        ("npm run absent; npm ls; npm run; pnpm --version", ""),
        ("npm run mark -w @team/a", "packages/a/m"),
        ("npm run mark --workspaces", "packages/a/m packages/b/m"),
        ("pnpm --filter ./packages/b mark", "packages/b/m"),
        ("pnpm -r run mark", "packages/a/m packages/b/m"),
        ("yarn workspace b mark", "packages/b/m"),
        ("npx eslint --fix src/a.js", "src/a.js"),
        ("yarn eslint --fix src/a.js", "src/a.js"),
        ("pnpm exec tsc --noEmit --outDir x", "BUILD x"),
        ("pnpm dlx prettier@3 -w src/a.js", "INSTALL? src/a.js"),
        ("tsc -p packages/b", "BUILD packages/b/src/**/*.js packages/b/src/**/*.mjs packages/b/src/**/*.cjs"),
        ("npm ci", f"{INSTALLED} package-lock.json"),
        ("yarn --ignore-scripts", f"{INSTALLED} yarn.lock"),
        ("pnpm add -D left --filter b", "INSTALL BUILD pnpm-lock.yaml _tmp_* packages/b/package.json"),
        ("npm create vite@latest app -- --template vue", "INSTALL? app"),
        ("npm init -y", "package.json"),
        ("npm version patch", "COMMIT package.json package-lock.json"),
        (
            "npm --prefix web run build",
            "BUILD web/site web/node_modules/.vite web/node_modules/.vite-temp web/vite.config.ts.timestamp-*",
        ),
        ("vitest run --coverage", "BUILD node_modules/.vite node_modules/.vite-temp **/__snapshots__ coverage"),
    ],
)
def test_a_node_project_gets_what_its_scripts_need(needs, put, command, expected):
    put(NODE)
    assert needs(command) == set(expected.split())


def test_a_projects_script_gets_no_intent_that_needs_the_mandate(needs, put):
    put(NODE | {".git/config": '[remote "origin"]\nurl = https://example.net/r\n'})
    assert needs("npm run deploy") == {"BUILD", "COMMIT"}
    assert needs(NODE["package.json"]["scripts"]["deploy"]) == {"COMMIT", "PUSH", "example.com:443", "example.org:443"}


def test_a_script_that_the_command_line_starts_itself_is_not_read(needs, put):
    put(NODE)
    assert needs("TO=x sh scripts/note.sh; node scripts/stamp.js") == set()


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
        ("poetry run black src/a.py", "src/a.py"),
        ("uvx ruff@0.5 check --fix src/a.py", "INSTALL? .ruff_cache src/a.py"),
        ("uv tool run --from black black src/a.py", "INSTALL? src/a.py"),
        ("pipx run black $(cat list)", "INSTALL? **/*.py **/*.pyi **/*.ipynb"),
        ("ruff check --select I src; ruff format --check", ".ruff_cache"),
        ("cd lib; ruff check a.py", "lib/.ruff_cache lib/a.py"),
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
        ("cargo fmt", "**/*.rs"),
        ("cargo fmt -- --check", ""),
        ("cargo new more", "more Cargo.toml"),
        ("go build", "BUILD tool tool-go-tmp-umask"),
        ("go build ./cmd/serve", "BUILD serve serve-go-tmp-umask"),
        ("go build -ldflags '-s -w' -o=bin/ ./...", "BUILD bin"),
        ("go test -coverprofile=c.out ./... && go vet ./...", "BUILD c.out"),
        ("go -C uses run .", "BUILD INSTALL? uses/go.sum"),
        ("cd cmd && go mod tidy", "INSTALL BUILD go.mod go.sum"),
        ("mkdir n && cd n && go mod init n", "n"),
        ("go generate ./cmd/...", "BUILD cmd"),
        ("gofmt -l .; gofmt -s -w cmd", "cmd/**/*.go"),
        ("./mvnw -q -DskipTests package", "BUILD INSTALL? target"),
        ("mvn -o -f java/pom.xml spotless:apply", "BUILD java/**/target java/**/*.java"),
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
