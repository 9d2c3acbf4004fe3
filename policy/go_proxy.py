"""What may be asked of Go's public servers.

They fetch whatever module a request names. So a request for a stranger's domain would carry its path to that stranger.
"""

from intentcage.policy.patterns import Pattern

_DOMAINS = b"""bitbucket.org buf.build cel.dev cloud.google.com codeberg.org connectrpc.com dario.cat entgo.io
    filippo.io github.com gitlab.com go.etcd.io go.mongodb.org go.opencensus.io go.opentelemetry.io go.starlark.net
    go.temporal.io go.uber.org go.yaml.in gocloud.dev golang.org gonum.org google.golang.org gopkg.in gorm.io
    gotest.tools helm.sh honnef.co k8s.io modernc.org mvdan.cc nhooyr.io oras.land rsc.io sigs.k8s.io""".split()
_PATHS = {
    "proxy.golang.org": (*_DOMAINS, b"sumdb/sum.golang.org/supported"),
    "sum.golang.org": (*(b"lookup/" + domain for domain in _DOMAINS), b"tile", b"latest"),
    "storage.googleapis.com": (b"proxy-golang-org-prod",),  # where the proxy has its larger files
}


def paths_at(host: str) -> tuple[Pattern, ...]:
    """All, for any other index."""
    return tuple(map(Pattern.exact, _PATHS.get(host, (b"",))))
