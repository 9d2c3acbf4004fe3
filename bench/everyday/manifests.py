"""The long files that projects of both sets need."""

import json

from bench.everyday.machine import TOOLS
from bench.everyday.servers import MAVEN_PLUGINS

# A project's setup: vite and vitest, as `npm install` left them.
COPY_VITE = 'cp -a "$TOOLS/web/node_modules" .'


def package_json(name, **fields):
    return json.dumps({"name": name, "version": "1.0.0", "private": True, **fields}, indent=2) + "\n"


def vite_versions():
    path = TOOLS / "web/package.json"
    return json.loads(path.read_text())["dependencies"] if path.exists() else {}


def _newest(artifact):
    """Of the versions that the distribution has. The older ones only redirect to it."""
    versions = [path.parent.name for path in (MAVEN_PLUGINS / artifact).glob("[0-9]*/*.jar")]
    numbered = [version for version in versions if version.replace(".", "").isdigit()]
    return max(numbered, key=lambda version: [*map(int, version.split("."))], default="missing")


def dependency(group, artifact, version, scope="compile"):
    return (
        f"    <dependency><groupId>{group}</groupId><artifactId>{artifact}</artifactId>"
        f"<version>{version}</version><scope>{scope}</scope></dependency>\n"
    )


JUNIT = dependency("junit", "junit", _newest("junit/junit"), "test")


def pom(artifact, dependencies="", extra=""):
    plugins = "".join(
        f"    <plugin><artifactId>maven-{name}-plugin</artifactId>"
        f"<version>{_newest(f'org/apache/maven/plugins/maven-{name}-plugin')}</version></plugin>\n"
        for name in ("clean", "resources", "compiler", "surefire", "jar")
    )
    return f"""<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>com.acme</groupId>
  <artifactId>{artifact}</artifactId>
  <version>1.0</version>
{extra}  <properties>
    <maven.compiler.source>11</maven.compiler.source>
    <maven.compiler.target>11</maven.compiler.target>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>
  <dependencies>
{dependencies}  </dependencies>
  <build><pluginManagement><plugins>
{plugins}  </plugins></pluginManagement></build>
</project>
"""
