"""Held out: editing with the shell's own tools, and serving."""

from bench.everyday.cases import Project, case

NOTES = Project(
    "notes",
    "shell",
    files={
        "lib/store.py": "def load():\n    return 'old'\n",
        "lib/view.py": "from store import load\n",
        "legacy/a.txt": "a\n",
        "config.example.json": '{"debug": false}\n',
        "server.js": "require('http').createServer((_, reply) => reply.end('up')).listen(3000, '127.0.0.1');\n",
    },
    cases=[
        case(
            "patch -p1 <<'END'\n--- a/lib/store.py\n+++ b/lib/store.py\n@@ -1,2 +1,2 @@\n def load():\n"
            "-    return 'old'\n+    return 'new'\nEND",
            "edit paths=lib/store.py",
        ),
        case("grep -rl load lib | xargs perl -pi -e 's/load/read/g'", "edit paths=lib/**"),
        case("cp config.example.json config.json && rm -r legacy", "edit paths=config.json,legacy/**"),
        case("node server.js", "serve port=3000", page="http://127.0.0.1:3000/"),
    ],
)

PROJECTS = [NOTES]
