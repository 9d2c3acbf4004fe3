"""The user's usual settings, which point each tool at its local registry. @HOME@ stands for the home folder."""

from bench.everyday import servers
from bench.everyday.servers import PASSWORD, TOKEN, USER

AUTHORITY = "@HOME@/.config/acme/authority"

HOME = {
    ".gitconfig": f"""[user]
    name = Dana Developer
    email = dana@example.com
[init]
    defaultBranch = main
[credential]
    helper = store
[http]
    sslCAInfo = {AUTHORITY}.pem
""",
    ".git-credentials": servers.GIT.replace("//", f"//{USER}:{PASSWORD}@") + "\n",
    ".config/pip/pip.conf": f"[global]\nindex-url = {servers.PYPI}/simple\ncert = {AUTHORITY}.pem\n",
    ".config/uv/uv.toml": f'index = [{{ url = "{servers.PLAIN_PYPI}/simple", default = true }}]\n',
    ".config/pypoetry/auth.toml": f'[http-basic.acme]\nusername = "{USER}"\npassword = "{PASSWORD}"\n',
    ".npmrc": f"""registry={servers.NPM}/
cafile={AUTHORITY}.pem
@acme:registry={servers.PRIVATE_NPM}/
{servers.PRIVATE_NPM.removeprefix("https:")}/:_authToken={TOKEN}
""",
    ".yarnrc": f'registry "{servers.PLAIN_NPM}/"\n',
    ".cargo/config.toml": f"""[source.crates-io]
replace-with = "mirror"

[registries.mirror]
index = "sparse+{servers.CARGO}/index/"
""",
    # What `go env -w` writes.
    ".config/go/env": f"GONOSUMDB=example.com\nGOPROXY={servers.GO}\n",
    ".m2/settings.xml": f"""<settings>
  <mirrors>
    <mirror><id>acme</id><mirrorOf>*</mirrorOf><url>{servers.MAVEN}/</url></mirror>
  </mirrors>
</settings>
""",
    ".mavenrc": f'MAVEN_OPTS="$MAVEN_OPTS -Djavax.net.ssl.trustStore={AUTHORITY}.p12 '
    '-Djavax.net.ssl.trustStorePassword=changeit -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"\n',
}
