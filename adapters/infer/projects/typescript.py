"""The compilers, bundlers and test runners of JavaScript projects."""

import re

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ProgramCall, options, table
from intentcage.adapters.infer.marks import DEEP, STAR
from intentcage.adapters.infer.settings import Settings

_TSC_OUTPUTS = ("outDir", "outFile", "declarationDir", "tsBuildInfoFile")
_TSC_VALUED = "-p --project -t --target -m --module --lib --rootDir --moduleResolution --jsx --types"
_MOST_CONFIGS = 64
_ENDINGS = ("js", "ts", "mjs", "mts", "cjs", "cts")


def _compiler_options(call: ProgramCall, file: str, seen: set[str]) -> Settings:
    """With those that it extends, and with each output as an absolute path."""
    if (file := call.path(file)) in seen or len(seen) >= _MOST_CONFIGS:
        return Settings()
    seen.add(file)
    here = call.within(marks.dirname(file))
    settings = call.settings(file)
    merged = Settings()
    for base in settings.texts("extends"):
        merged |= _compiler_options(here, base.removesuffix(".json") + ".json", seen)
    own = settings.part("compilerOptions")
    merged |= own | {key: here.path(own.text(key)) for key in _TSC_OUTPUTS if own.text(key)}
    return merged


def _emit(call: ProgramCall, settings: Settings, stems: list[str]) -> None:
    call.write(*map(settings.text, _TSC_OUTPUTS))
    if not (settings.get("noEmit") or settings.text("outDir") or settings.text("outFile")):
        endings = ["js", "mjs", "cjs"]
        endings += ["d.ts"] if settings.get("declaration") or settings.get("composite") else []
        endings += ["js.map", "d.ts.map"] if settings.get("sourceMap") or settings.get("declarationMap") else []
        call.write(*(f"{stem}.{ending}" for stem in stems for ending in endings))


def _tsc(call: ProgramCall) -> None:
    found = options(call.args, " ".join([_TSC_VALUED, *(f"--{key}" for key in _TSC_OUTPUTS)]))
    if found.has("--init"):
        call.write("tsconfig.json")
    if found.has("--init -v --version -h --help"):
        return
    call.builds()
    given = {name[2:]: call.path(value) if name[2:] in _TSC_OUTPUTS else value or True for name, value in found.given}
    building = found.has("-b --build")
    if found.operands and not building:  # then no tsconfig.json is read, and what a file imports is compiled too
        _emit(call, Settings(given), [f"{marks.dirname(word)}/{DEEP}/{STAR}" for word in found.operands])
        return
    waiting = found.values("-p --project") or found.operands or [call.nearest("tsconfig.json") or "."]
    for _ in range(_MOST_CONFIGS):
        if not waiting:
            break
        word = waiting.pop()
        file = call.path(word if word.endswith(".json") else word + "/tsconfig.json")
        here = call.within(marks.dirname(file))
        own = call.settings(file)
        if own.get("files") != [] or own.get("include"):
            folders = [re.split(r"[*?]", each)[0] for each in own.texts("include")]
            folders = [each if here.is_folder(each) else marks.dirname(each) for each in folders] or ["."]
            settings = Settings(_compiler_options(call, file, set()) | given)
            _emit(here, settings, [f"{folder or '.'}/{DEEP}/{STAR}" for folder in folders])
        waiting += [here.path(each.text("path")) for each in own.parts("references") if building]


def _load_config(call: ProgramCall, *names: str, given: str = "") -> str:
    """Vite bundles its config into a temporary file. Returns the config's text."""
    files = [given] if given else [f"{name}.config.{ending}" for name in names for ending in _ENDINGS]
    files = list(filter(call.exists, files))
    call.builds("node_modules/.vite", "node_modules/.vite-temp", *(f"{file}.timestamp-{STAR}" for file in files[:1]))
    return "".join(map(call.read, files[:1]))


def _vite(call: ProgramCall) -> None:
    found = options(call.args, "--port --outDir -c --config -m --mode --base -l --logLevel")
    if found.has("-v --version -h --help"):
        return
    verbs = ("build", "preview", "dev", "serve", "optimize")
    verb = next((word for word in found.operands if word in verbs), "dev")
    root = call.within(*[word for word in found.operands if word not in verbs and call.is_folder(word)][:1])
    given = found.value("-c --config")
    config = _load_config(root, "vite", given=call.path(given) if given else "")
    if verb == "build":
        inner = root.within(*re.findall(r"""\broot: ?['"]([^'"\n]{1,200})['"]""", config)[:1])
        named = re.findall(r"""\boutDir: ?['"]([^'"\n]{1,200})['"]""", config)
        inner.write(*found.values("--outDir") or named or ["dist"])
    elif verb != "optimize":
        section, default = ("preview", "4173") if verb == "preview" else ("server", "5173")
        ports = re.findall(rf"\b{section}: ?\{{[^{{}}]{{0,2000}}?\bport: ?([^\s,}}]+)", config)
        call.serves(found.value("--port", [*ports, default][0]))


def _tests(call: ProgramCall) -> None:
    """A snapshot that is missing is written unasked."""
    found = options(call.args, "--outputFile --coverageDirectory --config --root")
    call = call.within(*found.values("--root"))
    if call.name == "vitest":
        _load_config(call, "vitest", "vite", given=found.value("--config"))
    call.builds(f"{DEEP}/__snapshots__", *found.values("--coverageDirectory"))
    call.write(*(value for name, value in found.given if name.startswith("--outputFile")))
    if any(name.startswith("--coverage") for name, _ in found.given):
        call.write("coverage")
    if found.has("-u --update --updateSnapshot"):  # some stand in the tests themselves
        call.write(f"{DEEP}/{STAR}.test.{STAR}", f"{DEEP}/{STAR}.spec.{STAR}")


def _bundler(call: ProgramCall) -> None:
    outputs = "--outfile --outdir --out-dir -o --file -d --dir --output-path"
    named = options(call.args, outputs).values(outputs)
    call.builds(*named or ["dist"], *(word + ".map" for word in named if "--sourcemap" in call.args))


TOOLS = table(
    {
        "tsc vue-tsc": _tsc,
        "vite": _vite,
        "vitest jest": _tests,
        "esbuild rollup webpack tsup babel": _bundler,
    }
)
