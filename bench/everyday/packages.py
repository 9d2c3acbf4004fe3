"""Small packages, and the files that each kind of registry serves for them. Every byte is the same on every run."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from collections import defaultdict

_PUBLISHED = "2024-01-01T00:00:00Z"


def _zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            entry = zipfile.ZipInfo(name, (2024, 1, 1, 0, 0, 0))
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, text)
    return data.getvalue()


def _tar(top, files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"{top}/{name}")
            entry.size = len(text)
            entry.mtime = 1704067200
            entry.mode = 0o755 if text.startswith("#!") else 0o644
            archive.addfile(entry, io.BytesIO(text.encode()))
    return gzip.compress(data.getvalue(), mtime=0)


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _wheel(name, version, *requires):
    """A module of that name with `VERSION`, and a command of that name that prints it."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = '{version}'\n\n\ndef main():\n    print('{name}', VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {other}\n" for other in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: everyday\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    record = f"{info}/RECORD,,\n"
    for path, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        record += f"{path},sha256={digest},{len(text)}\n"
    return {f"{name}-{version}-py3-none-any.whl": _zip({**files, f"{info}/RECORD": record})}


def _sdist(name, version):
    files = {
        "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n",
        "pyproject.toml": '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
        f'[project]\nname = "{name}"\nversion = "{version}"\n',
        f"{name}.py": f"VERSION = '{version}'\n",
    }
    return {f"{name}-{version}.tar.gz": _tar(f"{name}-{version}", files)}


PYTHON = {
    **_wheel("tinywords", "1.0"),
    **_wheel("tinywords", "1.1"),
    **_wheel("tinygreet", "1.0", "tinywords"),
    **_wheel("tinygreet", "2.0", "tinywords"),
    **_wheel("tinydate", "1.0"),
    **_wheel("tinydate", "1.1"),
    **_wheel("tinyfast", "1.0"),
    **_sdist("tinyfast", "2.0"),  # so `only-binary` decides which version is installed
}
PRIVATE_PYTHON = _wheel("acmebilling", "1.0")


def hashed(name, version):
    """A line of a requirements file for `require-hashes`."""
    return f"{name}=={version} --hash=sha256:{_sha256(PYTHON[f'{name}-{version}-py3-none-any.whl'])}\n"


def python_index(archives):
    links = defaultdict(str)
    for file, data in archives.items():
        name = file.partition("-")[0].replace("_", "-").lower()
        links[name] += f'<a href="../../files/{file}#sha256={_sha256(data)}">{file}</a>\n'
    pages = {f"/simple/{name}/": f"<!DOCTYPE html>\n<html><body>\n{a}</body></html>\n" for name, a in links.items()}
    return pages | {f"/files/{file}": data for file, data in archives.items()}


def _node(name, version, files=(), **manifest):
    index = f"module.exports = '{name} {version}';\n"
    return {"name": name, "version": version, "license": "MIT", **manifest}, {"index.js": index, **dict(files)}


_GREET = "#!/usr/bin/env node\nconsole.log('hello from', require('tiny-pad'));\n"
_FORMAT = """#!/usr/bin/env node
const fs = require('fs');
for (const file of process.argv.slice(2)) fs.writeFileSync(file, fs.readFileSync(file, 'utf8').replace(/ +$/gm, ''));
"""
NODE = [
    *(_node("tiny-pad", version) for version in ("1.0.0", "1.1.0", "2.0.0")),
    *(_node("tiny-date", version) for version in ("1.0.0", "1.2.0")),
    _node("tiny-greet", "1.0.0", {"cli.js": _GREET}, bin={"tiny-greet": "cli.js"}, dependencies={"tiny-pad": "^1.0.0"}),
    _node("tiny-fmt", "1.0.0", {"cli.js": _FORMAT}, bin={"tiny-fmt": "cli.js"}),
    _node(
        "tiny-native",
        "1.0.0",
        {"build.js": "require('fs').writeFileSync('built.txt', 'built');\n"},
        scripts={"postinstall": "node build.js"},
    ),
]
PRIVATE_NODE = [_node("@acme/billing", "1.0.0")]


def node_index(url, packages):
    served, versions = {}, defaultdict(dict)
    for manifest, files in packages:
        name, version = manifest["name"], manifest["version"]
        path = f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
        served[path] = data = _tar("package", {"package.json": json.dumps(manifest), **files})
        integrity = f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}"
        dist = {"tarball": url + path, "integrity": integrity, "shasum": hashlib.sha1(data).hexdigest()}
        versions[name][version] = {**manifest, "dist": dist}
    for name, found in versions.items():
        times = dict.fromkeys(found, _PUBLISHED)
        listing = {"name": name, "dist-tags": {"latest": max(found)}, "versions": found, "time": times}
        served[f"/{name}"] = json.dumps(listing)
    return served | {"/-/npm/v1/security/advisories/bulk": "{}"}


def cargo_index(url):
    """A sparse registry. tinygen has a build script."""
    script = """fn main() {
    std::fs::write(std::env::var("OUT_DIR").unwrap() + "/made.rs", "pub const MADE: u8 = 7;").unwrap();
}
"""
    generated = {"build.rs": script, "src/lib.rs": 'include!(concat!(env!("OUT_DIR"), "/made.rs"));\n'}
    served = defaultdict(str, {"/index/config.json": json.dumps({"dl": f"{url}/crates"})})
    for name, version, extra in (
        ("tinypad", "0.1.0", {}),
        ("tinypad", "0.1.1", {}),
        ("tinydate", "1.0.0", {}),
        ("tinygen", "0.2.0", generated),
    ):
        files = {
            "Cargo.toml": f'[package]\nname = "{name}"\nversion = "{version}"\nedition = "2021"\n',
            "src/lib.rs": f'pub const VERSION: &str = "{version}";\n',
        }
        served[f"/crates/{name}/{version}/download"] = data = _tar(f"{name}-{version}", files | extra)
        entry = {"name": name, "vers": version, "deps": [], "cksum": _sha256(data), "features": {}, "yanked": False}
        served[f"/index/{name[:2]}/{name[2:4]}/{name}"] += json.dumps(entry) + "\n"
    return dict(served)


def go_index():
    """Each module has a constant `Version`, and a command under cmd/ that prints it."""
    served = defaultdict(str)
    for name, version in (("pad", "v1.0.0"), ("pad", "v1.1.0"), ("date", "v1.0.0")):
        module = f"example.com/{name}"
        files = {
            "go.mod": f"module {module}\n\ngo 1.19\n",
            f"{name}.go": f'package {name}\n\nconst Version = "{version}"\n',
            f"cmd/{name}/main.go": f'package main\n\nimport "fmt"\n\nfunc main() {{ fmt.Println("{version}") }}\n',
        }
        served[f"/{module}/@v/list"] += f"{version}\n"
        served[f"/{module}/@v/{version}.info"] = json.dumps({"Version": version, "Time": _PUBLISHED})
        served[f"/{module}/@v/{version}.mod"] = files["go.mod"]
        served[f"/{module}/@v/{version}.zip"] = _zip({f"{module}@{version}/{k}": v for k, v in files.items()})
    return dict(served)


def maven_index():
    """Each jar holds one resource, NAME.txt, with its version."""
    served = {}
    for name, version in (("words", "1.0"), ("words", "1.1"), ("dates", "1.0")):
        stem = f"/com/example/{name}/{version}/{name}-{version}"
        served[f"{stem}.jar"] = _zip({f"{name}.txt": version})
        served[f"{stem}.pom"] = (
            "<project><modelVersion>4.0.0</modelVersion><groupId>com.example</groupId>"
            f"<artifactId>{name}</artifactId><version>{version}</version></project>"
        )
    return served
