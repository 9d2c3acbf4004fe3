import asyncio

import anyio
import pytest

from intentcage.client import AsyncClient, Intent, IntentRefused
from tests.support import ok, sh


async def story(ws):
    async with AsyncClient.embedded() as cage, cage.sandbox(workspace=ws) as box:
        denied = await box.run(sh("echo hi > a"))
        assert ok(await box.run(sh("cat > a; cat a"), intents=[denied.denials[0].intent], input=b"hi")) == "hi"
        with pytest.raises(IntentRefused):
            await box.declare(Intent("unknown"))

        shell = await box.spawn(["sh"])
        lease = await box.declare(Intent("edit", paths=["b"]), command=shell)
        await lease.renew(30)
        await shell.stdin.write(b"exec 3>b; echo open\n")
        assert await shell.stdout.readline() == b"open\n"
        assert len((await lease.revoke()).holders) == 1
        await shell.stdin.write(b"echo x >&3; exit 5\n")
        assert (await shell.wait()).exit_code == 5
        assert await shell.stderr.read()

        async with anyio.create_task_group() as tasks:  # each waits for the other, so they must overlap
            tasks.start_soon(box.run, sh("touch /tmp/one; until [ -e /tmp/two ]; do sleep 0.01; done"))
            tasks.start_soon(box.run, sh("touch /tmp/two; until [ -e /tmp/one ]; do sleep 0.01; done"))

        with anyio.move_on_after(0.3) as scope:
            await box.run(["sleep", "777"])
        assert scope.cancelled_caught
        with anyio.fail_after(20):
            while (await box.run(["pgrep", "-f", "sleep 77[7]"])).exit_code == 0:
                pass


@pytest.mark.trio
async def test_it_works_on_trio(ws):
    await story(ws)


def test_it_works_on_asyncio(ws):
    asyncio.run(story(ws))


def test_it_can_be_awaited_and_closed_by_hand(ws, served):
    async def main():
        cage = await AsyncClient.connect(served)
        command = await (await cage.sandbox(ws)).spawn(["seq", "3"])
        lines = [line async for line in command.stdout]
        await cage.close()
        return lines

    assert asyncio.run(main()) == [b"1\n", b"2\n", b"3\n"]
