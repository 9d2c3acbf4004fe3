"""JavaScript: npm, pnpm, yarn, vite and vitest."""

from bench.everyday.cases import Project, case
from bench.everyday.manifests import COPY_VITE, package_json, vite_versions

_GREET = "node_modules/.bin/tiny-greet"
_FILES = {
    ".gitignore": "node_modules/\ndist/\n",
    "package.json": package_json(
        "shop",
        scripts={"build": "node build.js", "test": "node --test", "format": "tiny-fmt src/index.js"},
        dependencies={"tiny-greet": "^1.0.0"},
        devDependencies={"tiny-fmt": "^1.0.0"},
    ),
    "build.js": "const fs = require('fs');\nfs.rmSync('dist', { recursive: true, force: true });\n"
    "fs.mkdirSync('dist');\nfs.copyFileSync('src/index.js', 'dist/index.js');\n",
    "src/index.js": "module.exports = require('tiny-greet');   \n",
    "test/index.test.js": "require('node:test')('loads', () => require('../src'));\n",
}


def _loads(name):
    return f"node -p \"require('{name}')\""


NPM = Project(
    "npm-app",
    "npm",
    files=_FILES,
    cases=[
        case("npm install", "install", check=_GREET),
        case("npm install @acme/billing", "install", check=_loads("@acme/billing")),
        case("npm i -D tiny-date", "install", before="echo save-exact=true >> ~/.npmrc", check=_loads("tiny-date")),
        case("npm install tiny-native", "install", before="echo ignore-scripts=true >> ~/.npmrc"),
        case("npm ci", "install", before="sed -i /ignore-scripts/d ~/.npmrc", check=_GREET),
        case("npm run build && npm test", "build"),
        case("npm run format", "edit paths=src/**"),
        case("npx tiny-greet", stdout=True),
    ],
)

PNPM = Project(
    "pnpm-app",
    "pnpm",
    files=_FILES,
    cases=[
        case("pnpm install", "install", check=f"{_GREET}; pnpm add -s tiny-date"),
        case("pnpm add -D tiny-date", "install", before="echo save-exact=true > .npmrc", check=_loads("tiny-date")),
        case("pnpm build", "build"),
        case("pnpm install --frozen-lockfile --offline", "install", before="rm -rf node_modules", check=_GREET),
    ],
)

YARN = Project(
    "yarn-app",
    "yarn",
    files=_FILES,
    cases=[
        case("yarn", "install", check=_GREET),
        case("yarn add tiny-date", "install", before="""echo 'save-prefix "~"' >> ~/.yarnrc""", check=_GREET),
        case("yarn test", "build"),
        case("yarn remove tiny-date", "install", check=_GREET),
    ],
)

VITE = Project(
    "vite-app",
    "vite and vitest",
    files={
        ".gitignore": "node_modules/\ndist/\n",
        "package.json": package_json(
            "web",
            type="module",
            scripts={"dev": "vite", "build": "vite build", "test": "vitest run"},
            devDependencies=vite_versions(),
        ),
        "vite.config.js": "import { defineConfig } from 'vite';\n\nexport default defineConfig({ base: './' });\n",
        "index.html": '<!doctype html>\n<script type="module" src="/src/main.js"></script>\n',
        "src/main.js": "import { sum } from './sum.js';\n\ndocument.title = sum(1, 2);\n",
        "src/sum.js": "export const sum = (a, b) => a + b;\n",
        "src/sum.test.js": "import { expect, test } from 'vitest';\nimport { sum } from './sum.js';\n\n"
        "test('adds', () => expect(sum(1, 2)).toBe(3));\n",
    },
    setup=COPY_VITE,
    cases=[
        case("npm run build", "build"),
        case("npx vitest run", "build"),
        case("npm run dev", "serve port=5173", page="http://localhost:5173/"),
    ],
)

PROJECTS = [NPM, PNPM, YARN, VITE]
