"""Compilers, CMake, Maven, test runners and other programs that build."""

import re

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ParsedOptions, ProgramCall, Tool, options, table
from intentcage.adapters.infer.marks import DEEP, STAR
from intentcage.adapters.infer.settings import Settings

_PYTEST_OUTPUTS = "--junitxml --junit-xml --html --basetemp"
_COVERAGE_REPORTS = {"xml": "coverage.xml", "html": "htmlcov", "json": "coverage.json", "lcov": "coverage.lcov"}
_CMAKE_VALUED = "-B -S -D -G -C -U -T -A -j -t --build --install --prefix --install-prefix --preset --target --config"
_CMAKE_COMMANDS = {
    "make_directory": ["mkdir"],
    "copy": ["cp"],
    "copy_if_different": ["cp"],
    "copy_directory": ["cp", "-T"],
    "rename": ["mv"],
    "remove": ["rm"],
    "remove_directory": ["rm", "-r"],
}


def _builds(outputs: str = "", *, downloads: bool = False) -> Tool:
    def tool(call: ProgramCall) -> None:
        found = options(call.args, outputs)
        call.builds(*found.values(outputs))
        if downloads and not found.has("--offline"):
            call.may_download()

    return tool


def _compiler(call: ProgramCall) -> None:
    valued = "-o -I -L -l -D -U -W -f -m -x -std -include -isystem -MF -MT -MD -MMD"
    flags = [word for word in call.args if word not in ("-MD", "-MMD", "-MP", "-coverage")]
    found = options(flags, valued, attached="-O -g -s -p -n -r")
    stems = [marks.basename(word).rpartition(".")[0] for word in found.operands]
    made = [stem + (".o" if found.has("-c") else ".s") for stem in stems] if found.has("-c -S") else ["a.out"]
    made = found.values("-o") or (made if stems and not found.has("-E -M") else [])
    call.write(*made, *found.values("-MF"))
    if {"-MD", "-MMD"} & set(call.args) and not found.has("-MF"):
        call.write(*(re.sub(r"\.[^./]*$", "", word) + ".d" for word in made))
    if "--coverage" in call.args:
        call.builds()


def _rustc(call: ProgramCall) -> None:
    found = options(call.args, "-o --out-dir --edition -C -L --crate-type")
    stems = [marks.basename(word).removesuffix(".rs") for word in found.operands]
    call.builds(*found.values("-o --out-dir") or [stem for stem in stems if not call.is_folder(stem)])


def _pytest(call: ProgramCall) -> None:
    found = options(call.args, f"{_PYTEST_OUTPUTS} --cov-report")
    call.builds(*found.values(_PYTEST_OUTPUTS), *([".coverage", f".coverage.{STAR}"] if found.has("--cov") else []))
    for kind, _, path in (report.partition(":") for report in found.values("--cov-report")):
        call.write(*([path or _COVERAGE_REPORTS[kind]] if kind in _COVERAGE_REPORTS else []))


def _coverage(call: ProgramCall) -> None:
    verb, *args = call.args or [""]
    call.builds(".coverage", f".coverage.{STAR}")
    if verb in _COVERAGE_REPORTS:
        call.write(options(args, "-o -d --directory").value("-o -d --directory", _COVERAGE_REPORTS[verb]))
    elif verb == "run" and "-m" in args:
        call.run(["python", *args[args.index("-m") :]])


def _preset_folder(call: ProgramCall, name: str) -> str:
    """A preset for building or testing names one for configuring, which may inherit its folder."""
    files = [call.settings(each) for each in ("CMakeUserPresets.json", "CMakePresets.json")]
    for preset in (each for file in files for kind in ("buildPresets", "testPresets") for each in file.parts(kind)):
        if preset.get("name") == name:
            name = preset.text("configurePreset") or name
            break
    presets = {each.text("name"): each for file in files for each in file.parts("configurePresets")}
    waiting = [name]
    while waiting:
        if preset := presets.pop(waiting.pop(0), Settings()):
            if folder := preset.text("binaryDir"):
                folder = folder.replace("${sourceDir}", call.cwd).replace("${presetName}", name)
                return re.sub(r"\$\w{0,8}\{\w*\}", STAR, folder)
            waiting += preset.texts("inherits")
    return ""


def _installs(call: ProgramCall, folder: str, prefix: str = "") -> None:
    cached = re.findall(r"(?m)^CMAKE_INSTALL_PREFIX:\w+=(.+)", call.read(folder + "/CMakeCache.txt"))
    planned = call.tree.needs.prefixes.get(call.path(folder), "")
    call.write(call.variable("DESTDIR") or prefix or planned or "".join(cached[:1]))


def _build_generated(call: ProgramCall, targets: list[str]) -> bool:
    """Notes a build in a folder that CMake or Meson has filled, and says whether this is one."""
    if not (call.cwd in call.tree.needs.prefixes or call.exists("CMakeCache.txt") or call.exists("meson-info")):
        return False
    call.builds(".")
    if "install" in targets:
        _installs(call, ".")
    return True


def _configure(call: ProgramCall, found: ParsedOptions, preset: str) -> None:
    configured = [word for word in found.operands if call.exists(word + "/CMakeCache.txt")]
    folder = found.value("-B") or preset or [*configured, "."][0]
    given = [word.partition("=")[2] for word in found.values("-D") if word.startswith("CMAKE_INSTALL_PREFIX")]
    prefix = found.value("--install-prefix", "".join(given[-1:]))
    call.tree.needs.prefixes[call.path(folder)] = call.path(prefix) if prefix else ""
    call.builds(folder)


def _cmake(call: ProgramCall) -> None:
    if call.args[:1] == ["-E"]:
        verb, *args = call.args[1:] or [""]
        call.run([*_CMAKE_COMMANDS.get(verb, [verb]), *args])
        return
    named = "--preset" in {word.partition("=")[0] for word in call.args}
    found = options([word for word in call.args if not (named and word == "--build")], _CMAKE_VALUED)
    preset = _preset_folder(call, found.value("--preset")) if named else ""
    if folder := found.value("--install"):
        call.builds(folder)
        _installs(call, folder, found.value("--prefix"))
    elif "--build" in call.args:
        folder = found.value("--build", preset)
        call.builds(folder)
        if "install" in found.values("-t --target") + found.operands:
            _installs(call, folder)
    elif found.has("-P") or (named and not preset and not found.has("-B")):
        call.builds()
    elif found.operands or found.has("-B -S --preset"):
        _configure(call, found, preset)


def _ctest(call: ProgramCall) -> None:
    found = options(call.args, "--test-dir --preset --output-junit -O --output-log")
    preset = _preset_folder(call, found.value("--preset")) if found.has("--preset") else ""
    inside = call.within(found.value("--test-dir", preset or "."))
    inside.builds("Testing", *found.values("--output-junit -O --output-log"))
    _build_generated(inside, [])


def _ninja(call: ProgramCall) -> None:
    found = options(call.args, "-C -j -f -k -l -t")
    call = call.within(*found.values("-C"))
    if not _build_generated(call, found.operands):
        call.builds(".ninja_log", ".ninja_deps")


def _make(call: ProgramCall) -> None:
    found = options(call.args, "-C --directory -f --file --makefile -I -o -W", attached="-j -l -O")
    call = call.within(*found.values("-C --directory"))
    if not _build_generated(call, found.operands):
        call.builds()


def _meson(call: ProgramCall) -> None:
    found = options(call.args, "-C -D --prefix --buildtype")
    call.builds(*found.values("-C"), *(found.operands[1:2] if found.operands[:1] == ["setup"] else []))


def _maven(call: ProgramCall) -> None:
    found = options(call.args, "-f --file -D -P -s --settings -gs -pl --projects -rf -T -l --log-file")
    if not found.operands:
        return
    defined = dict(word.partition("=")[::2] for word in found.values("-D"))
    file = found.value("-f --file", ".")
    project = call.within(marks.dirname(file) if file.endswith(".xml") else file)
    pom = project.read("pom.xml")
    modules = f"{DEEP}/" if "<module>" in pom else ""
    project.builds(modules + "target", *([modules + "dependency-reduced-pom.xml"] if "shade-plugin" in pom else []))
    call.write(*found.values("-l --log-file"))
    project.write(*(defined.get(key, "") for key in ("outputDirectory", "outputFile", "mdep.outputFile")))
    call.write(defined.get("maven.repo.local", ""))
    if not found.has("-o --offline"):
        call.may_download()
    for goal in found.operands:
        if goal.startswith("versions:") and not goal.startswith("versions:display"):
            project.write(f"{modules}pom.xml{STAR}")
        elif goal == "archetype:generate":
            call.write(defined.get("artifactId", ""))
        elif goal.endswith(":wrapper"):
            project.write(".mvn/wrapper", "mvnw", "mvnw.cmd")


TOOLS = table(
    {
        "mypy mocha jest vitest vite tsc vue-tsc esbuild rollup webpack": _builds(),
        "make gmake": _make,
        "tox nox gradle gradlew": _builds(downloads=True),
        "pytest py.test": _pytest,
        "coverage": _coverage,
        "javac": _builds("-d"),
        "cc c++ gcc g++ clang clang++ ld": _compiler,
        "rustc": _rustc,
        "cmake": _cmake,
        "ctest": _ctest,
        "ninja": _ninja,
        "meson": _meson,
        "mvn mvnw": _maven,
    }
)
