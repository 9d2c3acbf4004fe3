"""The pages of small indexes, each with one package, for the tools that bench/everyday lacks."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

from tests.support import host


def zipped(files, mode=0o644):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            entry = zipfile.ZipInfo(name, (2024, 1, 1, 0, 0, 0))
            entry.external_attr = (0o100000 | mode) << 16
            archive.writestr(entry, text)
    return data.getvalue()


def gems(folder):
    spec = 'Gem::Specification.new("tea", "1.0") { |s| s.summary = s.author = "t"; s.files = ["lib/tea.rb"] }'
    host(
        folder,
        f"mkdir -p gem/lib; cd gem; echo 'puts 3' > lib/tea.rb; echo '{spec}' > tea.gemspec; gem build -q tea.gemspec",
    )
    gem = (folder / "gem/tea-1.0.gem").read_bytes()
    info = f"---\n1.0 |checksum:{hashlib.sha256(gem).hexdigest()}\n"
    versions = f"created_at: 2024-01-01T00:00:00Z\n---\ntea 1.0 {hashlib.md5(info.encode()).hexdigest()}\n"
    script = "print Zlib.deflate(Marshal.dump(Gem::Specification.load('tea.gemspec')))"
    quick = subprocess.check_output(["ruby", "-rzlib", "-e", script], cwd=folder / "gem")
    script = "print Marshal.dump([['tea', Gem::Version.new('1.0'), 'ruby']])"
    specs = gzip.compress(subprocess.check_output(["ruby", "-e", script]))
    return {
        "/versions": versions,
        "/info/tea": info,
        "/gems/tea-1.0.gem": gem,
        "/quick/Marshal.4.8/tea-1.0.gemspec.rz": quick,
        "/specs.4.8.gz": specs,
        "/prerelease_specs.4.8.gz": gzip.compress(b"\x04\b[\0"),
    }


def composer(url):
    package = {"name": "acme/tea", "version": "1.0.0", "dist": {"type": "zip", "url": f"{url}/tea.zip"}}
    package["autoload"] = {"files": ["tea.php"]}
    listing = json.dumps({"packages": {"acme/tea": {"1.0.0": package}}})
    return {"/packages.json": listing, "/tea.zip": zipped({"tea.php": "<?php echo 3;", "composer.json": "{}"})}


def nuget(url):
    spec = "<package><metadata><id>Tea</id><version>1.0.0</version><authors>t</authors><description>t</description></metadata></package>"
    resources = [{"@id": f"{url}/flat/", "@type": "PackageBaseAddress/3.0.0"}]
    return {
        "/index.json": json.dumps({"version": "3.0.0", "resources": resources}),
        "/flat/tea/index.json": json.dumps({"versions": ["1.0.0"]}),
        "/flat/tea/1.0.0/tea.1.0.0.nupkg": zipped({"Tea.nuspec": spec, "tea.txt": "3"}),
    }


def conda():
    record = {"name": "tea", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    record["noarch"] = "generic"
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:bz2") as archive:
        path = {
            "_path": "tea.txt",
            "path_type": "hardlink",
            "size_in_bytes": 1,
            "sha256": hashlib.sha256(b"3").hexdigest(),
        }
        about = {
            "info/index.json": json.dumps(record),
            "info/paths.json": json.dumps({"paths": [path], "paths_version": 1}),
        }
        for name, text in {**about, "tea.txt": "3"}.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    package = data.getvalue()
    record |= {
        "size": len(package),
        "md5": hashlib.md5(package).hexdigest(),
        "sha256": hashlib.sha256(package).hexdigest(),
    }
    return {
        "/noarch/repodata.json": json.dumps({"info": {"subdir": "noarch"}, "packages": {"tea-1.0-0.tar.bz2": record}}),
        "/noarch/tea-1.0-0.tar.bz2": package,
        **{f"/linux-{each}/repodata.json": json.dumps({"packages": {}}) for each in ("64", "aarch64")},
    }


def apt(folder):
    control = "Package: tea\nVersion: 1.0\nArchitecture: all\nMaintainer: t <t@example.com>\nDescription: t\n"
    (folder / "deb/DEBIAN").mkdir(parents=True)
    (folder / "deb/DEBIAN/control").write_text(control)
    host(folder, "dpkg-deb --build deb tea.deb")
    deb = (folder / "tea.deb").read_bytes()
    listing = f"{control}Filename: tea.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    return {"/Packages": listing, "/tea.deb": deb}
