"""Programs that build or test, with the options that name their outputs. The rest they get on use."""

from intentcage.inference.call import ProgramCall, Tool, options, table


def builder(outputs: str = "", folders: str = "") -> Tool:
    """`folders` are the options that change the current folder first."""

    def tool(call: ProgramCall) -> None:
        # A compiler's options, such as -pthread, are words and no clusters of letters.
        args = [
            word for word in call.args if word[:1] != "-" or word.partition("=")[0] in f"{outputs} {folders}".split()
        ]
        found = options([part for word in args for part in word.split("=", word[:1] == "-")], f"{outputs} {folders}")
        call.within(*found.values(folders)).builds(*found.values(outputs))

    return tool


TOOLS = table(
    {
        "make gmake ninja meson ctest mvn mvnw gradle gradlew tox nox mypy coverage": builder(),
        "mocha jest vitest vite next tsc vue-tsc esbuild rollup webpack": builder(),
        "pytest py.test": builder("--junitxml --junit-xml --html --basetemp"),
        "cc c++ gcc g++ clang clang++ ld rustc": builder("-o -MF --out-dir"),
        "javac": builder("-d"),
        "cmake": builder("-B --build --prefix"),
    }
)
