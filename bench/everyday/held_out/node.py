"""Held out: JavaScript."""

from bench.everyday.cases import Project, case
from bench.everyday.manifests import COPY_VITE, package_json, vite_versions

_IGNORED = "node_modules/\ndist/\n"
_BUILD = "mkdir -p dist && cp index.js dist/"
_MEMBERS = {
    ".gitignore": _IGNORED,
    "packages/core/package.json": package_json("core", scripts={"build": _BUILD}, dependencies={"tiny-pad": "^1.0.0"}),
    "packages/core/index.js": "console.log(require('tiny-pad'));\n",
    "packages/cli/package.json": package_json("cli", scripts={"build": _BUILD}, dependencies={"tiny-pad": "^2.0.0"}),
    "packages/cli/index.js": "console.log(require('tiny-pad'));\n",
}
_BOTH = "node packages/core/index.js; node packages/cli/index.js"

NPM = Project(
    "npm-workspaces",
    "npm",
    files={
        **_MEMBERS,
        "package.json": package_json("all", workspaces=["packages/*"], devDependencies={"tiny-native": "^1.0.0"}),
        ".npmrc": "ignore-scripts=true\n",
    },
    home={".npmrc": "save-prefix=~\nfund=false\n"},
    cases=[
        case("npm install", "install", check=_BOTH),
        case("npm install tiny-date -w packages/cli", "install", check=_BOTH),
        case("npm run build --workspaces", "build"),
        case("npm uninstall tiny-native", "install", check=_BOTH),
    ],
)

PNPM = Project(
    "pnpm-workspaces",
    "pnpm",
    files={
        **_MEMBERS,
        "package.json": package_json("all", devDependencies={"tiny-fmt": "^1.0.0"}),
        "pnpm-workspace.yaml": "packages:\n  - packages/*\n",
    },
    cases=[
        case("pnpm i", "install", check=_BOTH).then("pnpm -r build", "build"),
        case("pnpm --filter core add @acme/billing", "install", check=_BOTH),
        case(
            "pnpm exec tiny-fmt packages/cli/index.js",
            "edit paths=packages/cli/index.js",
            before="echo '// Prints.   ' >> packages/cli/index.js",
        ),
    ],
)

YARN = Project(
    "yarn-library",
    "yarn",
    files={
        ".gitignore": _IGNORED,
        "package.json": package_json("library", scripts={"build": _BUILD}, dependencies={"tiny-pad": "1.0.0"}),
        "index.js": "console.log(require('tiny-pad'));\n",
    },
    home={".yarnrc": "ignore-scripts true\n"},
    setup="yarn -s; rm -rf node_modules",
    cases=[
        case("yarn install --frozen-lockfile --offline", "install", check="node index.js"),
        case("yarn add --dev tiny-native", "install", check="node index.js"),
        case("yarn upgrade tiny-pad --latest && yarn build", "install", "build", check="node dist/index.js"),
    ],
)

VITE = Project(
    "vite-site",
    "vite and vitest",
    files={
        ".gitignore": _IGNORED,
        "package.json": package_json(
            "site",
            type="module",
            scripts={"preview": "vite preview", "test": "vitest"},
            devDependencies=vite_versions(),
        ),
        "vite.config.ts": "export default { build: { sourcemap: true } };\n",
        ".env": "VITE_TITLE=Shop\n",
        "public/robots.txt": "User-agent: *\n",
        "index.html": '<!doctype html>\n<script type="module" src="/src/main.ts"></script>\n',
        "src/main.ts": "document.title = import.meta.env.VITE_TITLE as string;\n",
        "src/menu.test.ts": "import { expect, test } from 'vitest';\n\n"
        "test('lists', () => expect(['tea']).toMatchSnapshot());\n",
    },
    setup=COPY_VITE,
    cases=[
        case("npx vite build", "build"),
        case("npm test -- --run -u", "build", "edit paths=src/**"),
        case("npm run preview", "serve port=4173", page="http://localhost:4173/"),
    ],
)

PROJECTS = [NPM, PNPM, YARN, VITE]
