"""Python: pip, uv, poetry, pytest and ruff."""

from bench.everyday.cases import Project, case
from bench.everyday.packages import hashed
from bench.everyday.servers import PLAIN_PYPI, PRIVATE_PYPI

_IGNORED = ".venv/\n__pycache__/\n*.egg-info/\ndist/\n"
_FREEZE = "uv pip freeze -q"

PIP = Project(
    "pip-app",
    "pip",
    files={
        ".gitignore": _IGNORED,
        "requirements.txt": "tinygreet==1.0\n",
        "locked.txt": hashed("tinydate", "1.0"),
        "pyproject.toml": '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n\n'
        '[project]\nname = "shop"\nversion = "0.1"\n',
        "src/shop/__init__.py": "NAME = 'shop'\n",
    },
    cases=[
        case("python3 -m venv .venv", "install", check=".venv/bin/python -c 'import pip, sys; print(sys.prefix)'"),
        case("source .venv/bin/activate && pip install -r requirements.txt", "install", check=".venv/bin/tinygreet"),
        case(".venv/bin/pip install -e .", "install", check=".venv/bin/python -c 'import shop; print(shop.__file__)'"),
        case(
            ".venv/bin/pip install tinyfast",
            "install",
            before="printf '[install]\\nonly-binary = :all:\\n' >> ~/.config/pip/pip.conf",
            check=_FREEZE,
        ),
        # The user's setting must refuse this.
        case(
            ".venv/bin/pip install tinydate",
            "install",
            status=1,
            before="echo 'require-hashes = true' >> ~/.config/pip/pip.conf",
        ),
        case(".venv/bin/python -m pip install -r locked.txt", "install", check=".venv/bin/tinydate"),
    ],
)

UV = Project(
    "uv-app",
    "uv",
    files={
        ".gitignore": _IGNORED,
        "pyproject.toml": """[project]
name = "shop"
version = "0.1.0"
requires-python = ">=3.11"
dependencies = ["tinywords"]

[build-system]
requires = ["uv_build>=0.9,<0.10"]
build-backend = "uv_build"
""",
        "src/shop/__init__.py": "import tinywords\n\nWORDS = tinywords.VERSION\n",
        "tests/test_shop.py": "import shop\n\n\ndef test_words():\n    assert shop.WORDS\n",
    },
    cases=[
        case("uv sync", "install", check=".venv/bin/python -c 'import shop; print(shop.WORDS)'"),
        case("uv add tinygreet", "install", check=".venv/bin/tinygreet"),
        case("uv add --dev pytest", "install", check=_FREEZE).then("uv run pytest -q", "build"),
        case("uv run tinygreet", stdout=True),
        case("uv build", "build"),
        case("uv sync --frozen --offline", "install", before="rm -rf .venv", check=".venv/bin/tinygreet"),
    ],
)

POETRY = Project(
    "poetry-app",
    "poetry",
    files={
        ".gitignore": _IGNORED,
        "pyproject.toml": f"""[project]
name = "shop"
version = "0.1.0"
requires-python = ">=3.11"
dependencies = ["tinywords"]

[[tool.poetry.source]]
name = "mirror"
url = "{PLAIN_PYPI}/simple/"

[[tool.poetry.source]]
name = "acme"
url = "{PRIVATE_PYPI}/simple/"
priority = "explicit"

[build-system]
requires = ["poetry-core"]
build-backend = "poetry.core.masonry.api"
""",
        "shop/__init__.py": "NAME = 'shop'\n",
    },
    cases=[
        case("poetry install", "install").then("poetry run tinywords", stdout=True),
        case("poetry run python -c 'import tinywords; print(tinywords.VERSION)'", stdout=True),
        case("poetry add --source acme acmebilling", "install"),
        case("poetry build", "build"),
    ],
)

CHECKS = Project(
    "checks",
    "pytest and ruff",
    files={
        ".gitignore": _IGNORED,
        "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["src"]\n\n[tool.ruff.lint]\nselect = ["F", "I"]\n',
        "src/cart.py": "import os\ndef total( items ):\n  return sum( items )\n",
        "tests/test_cart.py": """from cart import total


def test_total(tmp_path):
    (tmp_path / "sum").write_text(str(total([1, 2])))
    assert (tmp_path / "sum").read_text() == "3"
""",
    },
    cases=[
        case("pytest", "build"),
        case("ruff check .", status=1, stdout=True),
        case("ruff check --fix .", "edit paths=**", stdout=True),
        case("ruff format src", "edit paths=src/**", stdout=True),
        # The second run depends on what the first one noted.
        case("pytest -q", "build", status=1, before="echo 'def test_new(): assert 0' > tests/test_new.py").then(
            "pytest --lf --collect-only -q | grep ::", "build", stdout=True
        ),
    ],
)

PROJECTS = [PIP, UV, POETRY, CHECKS]
