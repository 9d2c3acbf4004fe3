"""Formatters and linters, which change the files of their language in the folders that they are given."""

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ProgramCall, Tool, options, table
from intentcage.adapters.infer.marks import DEEP, STAR, UNKNOWN

_SCRIPTS = "js jsx mjs cjs ts tsx mts cts vue svelte"
_WEB = f"{_SCRIPTS} css scss less html json jsonc json5 md mdx yaml yml graphql prettierrc"
_PYTHON_VALUED = """-l --line-length --profile -t --target-version --select --ignore --extend-select --extend-exclude
    --output-format --max-line-length --include -j --cache-dir --stdin-filename"""
_PRETTIER_VALUED = """--ignore-path --log-level --parser --plugin --print-width --tab-width --trailing-comma
    --end-of-line --cache-location"""
_ESLINT_VALUED = """-c --ext --rule -f --format --max-warnings --ignore-pattern --ignore-path --parser --plugin
    --fix-type --cache-location -o --output-file"""


def rewrite(call: ProgramCall, words: list[str], endings: str) -> None:
    """Many of these tools expand globs themselves. Of a list that is not known, only their own files count."""
    for word in words:
        for each in [word] if call.exists(word) else marks.from_deep_glob(word):
            if each.endswith(UNKNOWN):
                call.write(*(f"{each}.{ending}" for ending in endings.split()))
            elif each.endswith(DEEP) or marks.basename(each) == STAR:
                call.write(*(f"{marks.dirname(each)}/{DEEP}/{STAR}.{ending}" for ending in endings.split()))
            elif call.is_folder(each):
                call.write(*(f"{each}/{DEEP}/{STAR}.{ending}" for ending in endings.split()))
            else:
                call.write(each)


def _rewrites(endings: str, *, only_with: str = "", valued: str = "", here: bool = False) -> Tool:
    """`here`: with no operand it takes the current folder, and not its input."""

    def tool(call: ProgramCall) -> None:
        found = options(call.args, f"--config --exclude {valued}")
        if found.has(only_with) if only_with else not found.has("--check --diff --check-only --version --help"):
            rewrite(call, found.operands or (["."] if here else []), endings)

    return tool


def _ruff(call: ProgramCall) -> None:
    found = options(call.args, f"--config --exclude -o --output-file {_PYTHON_VALUED}")
    verb, *paths = found.operands or [""]
    if verb not in ("format", "check", "clean"):
        return
    root = call.nearest("ruff.toml", ".ruff.toml", "pyproject.toml") or call.cwd
    if not found.has("-n --no-cache"):
        call.write(found.value("--cache-dir", root + "/.ruff_cache"))
    call.write(*found.values("-o --output-file"))
    own = call.settings(root + "/ruff.toml") or call.settings(root + "/.ruff.toml")
    fixes = (own or call.settings(root + "/pyproject.toml").part("tool", "ruff")).get("fix") is True
    changes = verb == "format" or (verb == "check" and (fixes or found.has("--fix --fix-only --add-noqa")))
    if changes and not found.has("--check --diff --no-fix"):
        rewrite(call, paths or ["."], "py pyi ipynb" + (" md" if verb == "format" else ""))


def _eslint(call: ProgramCall) -> None:
    found = options(call.args, f"--config {_ESLINT_VALUED}")
    call.write(*found.values("-o --output-file"))
    if found.has("--cache"):
        call.write(found.value("--cache-location", ".eslintcache"))
    if found.has("--fix"):
        rewrite(call, found.operands or ["."], _SCRIPTS)


def _prettier(call: ProgramCall) -> None:
    found = options(call.args, f"--config {_PRETTIER_VALUED}")
    if found.has("--cache"):
        call.write(found.value("--cache-location", "node_modules/.cache/prettier"))
    if found.has("-w --write"):
        rewrite(call, [word for word in found.operands if not word.startswith("!")], _WEB)


def _biome(call: ProgramCall) -> None:
    found = options(call.args, "--config-path")
    if found.has("--write --fix --apply"):
        rewrite(call, found.operands[1:] or ["."], _WEB)


TOOLS = table(
    {
        "black isort": _rewrites("py pyi ipynb", valued=_PYTHON_VALUED),
        "autopep8 autoflake yapf docformatter": _rewrites("py", only_with="-i --in-place", valued=_PYTHON_VALUED),
        "ruff": _ruff,
        "rustfmt": _rewrites("rs", valued="--edition --config-path"),
        "clang-format": _rewrites("c h cc cpp hpp cxx", only_with="-i", valued="-style --style"),
        "shfmt": _rewrites("sh bash", only_with="-w --write", valued="-i -ln"),
        "stylelint": _rewrites("css scss less vue", only_with="--fix"),
        "markdownlint": _rewrites("md", only_with="-f --fix"),
        "eslint oxlint": _eslint,
        "prettier": _prettier,
        "biome": _biome,
        "flake8 pyflakes pycodestyle pylint pyright shellcheck yamllint commitlint": lambda call: None,
    }
)
