"""Held out: Python."""

from bench.everyday.cases import Project, case
from bench.everyday.packages import hashed
from bench.everyday.servers import PASSWORD, PLAIN_PYPI, PRIVATE_PYPI, USER

_IGNORED = ".venv/\n__pycache__/\ndist/\n"
_FREEZE = "uv pip freeze -q"

PIP = Project(
    "pip-service",
    "pip",
    files={".gitignore": _IGNORED, "requirements.lock": hashed("tinywords", "1.0")},
    home={
        ".config/pip/pip.conf": f"extra-index-url = {PRIVATE_PYPI}/simple\n",
        ".netrc": f"machine localhost login {USER} password {PASSWORD}\n",
    },
    setup="chmod 600 ~/.netrc; python3 -m venv .venv",
    cases=[
        case(".venv/bin/pip install --require-hashes -r requirements.lock", "install", check=".venv/bin/tinywords"),
        case(".venv/bin/pip install -U tinywords acmebilling", "install", check=_FREEZE),
        case(
            ". .venv/bin/activate && pip uninstall -y tinywords && pip freeze > requirements.txt",
            "install",
            check=_FREEZE,
        ),
    ],
)

UV = Project(
    "uv-service",
    "uv",
    files={
        ".gitignore": _IGNORED,
        "pyproject.toml": '[project]\nname = "service"\nversion = "0.1.0"\nrequires-python = ">=3.11"\n'
        'dependencies = ["tinyfast", "tinydate"]\n\n[tool.uv]\nno-build = true\n',
        "main.py": "import tinyfast\n\nprint(tinyfast.VERSION)\n",
    },
    cases=[
        case("uv lock", "install"),
        case("uv run main.py", "install", stdout=True, check=_FREEZE),
        case("uv remove tinydate", "install", check=_FREEZE),
        case("uv venv && uv pip install 'tinygreet<2'", "install", before="rm -rf .venv", check=".venv/bin/tinygreet"),
    ],
)

POETRY = Project(
    "poetry-service",
    "poetry",
    files={
        ".gitignore": _IGNORED,
        "pyproject.toml": f"""[tool.poetry]
package-mode = false

[tool.poetry.dependencies]
python = "^3.11"
tinydate = "^1.0"

[[tool.poetry.source]]
name = "mirror"
url = "{PLAIN_PYPI}/simple/"
""",
        "main.py": "import tinydate\n\nprint(tinydate.VERSION)\n",
    },
    home={".config/pypoetry/config.toml": "[virtualenvs]\nin-project = true\n"},
    cases=[
        case("poetry lock", "install"),
        case("poetry add --group dev tinygreet", "install", check=".venv/bin/tinygreet").then(
            "poetry run python main.py", stdout=True
        ),
        case("poetry remove tinydate", "install", check=_FREEZE),
    ],
)

CHECKS = Project(
    "library",
    "pytest and ruff",
    files={
        ".gitignore": _IGNORED,
        "conftest.py": "",
        "shapes.py": 'import sys\n\n\ndef area(side):\n    """\n    >>> area(2)\n    4\n    """\n    return side*side\n'
        '\n\nNAME = "shapes"\n',
        "tests/test_shapes.py": "from shapes import area\n\n\ndef test_area():\n    assert area(3) == 9\n",
    },
    home={".config/ruff/ruff.toml": '[format]\nquote-style = "single"\n'},
    cases=[
        case("pytest -x tests/test_shapes.py::test_area", "build"),
        case("ruff check --select F --fix shapes.py && ruff format shapes.py", "edit paths=shapes.py", stdout=True),
        case("ruff format --check . && pytest -q --doctest-modules", "build"),
    ],
)

PROJECTS = [PIP, UV, POETRY, CHECKS]
