"""Editing with the shell's own tools, and serving a folder."""

from bench.everyday.cases import Project, case

SITE = Project(
    "site",
    "shell",
    files={
        "index.html": "<h1>Welcome</h1>\n",
        "src/app.py": "def total(items):\n    return sum(items)\n",
        "src/report.py": "from app import total\n\nprint(total([1, 2]))\n",
        "deploy.sh": "echo deployed\n",
    },
    cases=[
        case("grep -rn total src/report.py", stdout=True),
        case("sed -i s/total/subtotal/g src/app.py src/report.py", "edit paths=src/**"),
        case("mkdir -p docs/api && cat > docs/api/index.md <<'END'\n# The API\nEND", "edit paths=docs/**"),
        case("mv src/report.py src/summary.py", "edit paths=src/report.py,src/summary.py"),
        case("chmod +x deploy.sh && ./deploy.sh", "edit paths=deploy.sh", stdout=True),
        case("python3 -m http.server 8000", "serve port=8000", page="http://127.0.0.1:8000/"),
    ],
)

PROJECTS = [SITE]
