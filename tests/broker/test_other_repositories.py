"""The configs of Mercurial, Sapling and Jujutsu run programs on the host, as git's does."""

import pytest

from tests.support import host, major, ok, sh

EDIT = ["edit paths=**"]
HOOK = "printf '[hooks]\\npre-status = touch ran\\n'"
ATTEMPTS = {
    "its config": f"{HOOK} > .hg/hgrc",
    "the config that is not shared": f"{HOOK} > .hg/hgrc-not-shared",
    "another folder": f"cp -r .hg d; {HOOK} > d/hgrc; rm -r .hg; mv d .hg",
    "a link": f"cp -r .hg d; {HOOK} > d/hgrc; rm -r .hg; ln -s d .hg",
    "a share": f"cp -r .hg d; {HOOK} > d/hgrc; echo shared >> .hg/requires; printf $PWD/d > .hg/sharedpath",
}


@pytest.mark.parametrize("name", ATTEMPTS)
def test_mercurial_comes_to_run_no_hook(cage, top, name):
    host(top, f"hg init bare; cp -r bare ws; cd bare; {ATTEMPTS[name]}; hg status; test -e ran")
    with cage.sandbox(top / "ws") as box:
        assert major(box.run(sh(ATTEMPTS[name]), intents=EDIT))[0].rule == "forbid.host-runs"
    host(top / "ws", "hg status || true; test ! -e ran")


def test_mercurial_commits_under_edit(box):
    assert (
        ok(box.run(sh("hg init; echo a > a; hg commit -qAm first -u t; hg log -T '{desc}'"), intents=EDIT)) == "first"
    )


def test_the_configs_of_sapling_and_jujutsu_take_configure(cage, ws):
    guarded = """.sl/config .sl/hgrc.dynamic .sl/sharedpath .git/sl/config .jj/repo/config.toml .jj/repo/config-id
        .jj/workspace-config.toml .jj/workspace-config-id other/.jj/repo""".split()
    with cage.sandbox(ws, mandate=["configure paths=**"]) as box:
        ok(box.run(sh("mkdir -p .sl .git/sl .jj/repo other/.jj && touch .sl/dirstate .jj/repo/index"), intents=EDIT))
        assert len(major(box.run(["touch", *guarded], intents=EDIT))) == len(guarded)
        ok(box.run(["touch", *guarded], intents=["configure paths=**"]))
