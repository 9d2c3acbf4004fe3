"""The formats of settings. Each reads a text into a tree, and writes what a sieve lets through of some texts."""

from intentcage.client.packages.formats import apt, bundler, gradle, ini, npmrc, small, tables, xml
from intentcage.client.packages.formats.format import Format
from intentcage.protocol import tools

FORMATS: dict[tools.Format, Format] = {
    tools.Format.INI: ini.Ini(),
    tools.Format.JSON: tables.Json(),
    tools.Format.PROPERTIES: tables.Properties(),
    tools.Format.TOML: tables.Toml(),
    tools.Format.XML: xml.Xml(),
    tools.Format.YAML: tables.Yaml(),
    tools.Format.APT_SOURCES: apt.Sources(),
    tools.Format.BUNDLER: bundler.Config(),
    tools.Format.DENO_TOKENS: small.DenoTokens(),
    tools.Format.GO_ENV: small.GoEnv(),
    tools.Format.GRADLE_SCRIPT: gradle.Script(),
    tools.Format.HGRC: ini.Hgrc(),
    tools.Format.NETRC: apt.Logins(),
    tools.Format.NPMRC: npmrc.Npmrc(),
    tools.Format.NUGET_LOGIN: small.NugetLogin(),
    tools.Format.YARNRC: npmrc.Yarnrc(),
}
