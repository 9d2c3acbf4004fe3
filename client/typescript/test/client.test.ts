// Runs outside the checkout, on the packed client and a real daemon at INTENTCAGE_SOCKET.
import assert from "node:assert/strict";
import { once } from "node:events";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import { generateText, stepCountIs } from "ai";
import { MockLanguageModelV3 } from "ai/test";
import {
  Client,
  formatIntent,
  IntentcageError,
  IntentRefused,
  intentOf,
  LeaseEnded,
  type SandboxOptions,
  StillRunning,
} from "intentcage";
import { commandTool } from "intentcage/ai";

const sh = (script: string) => ["sh", "-c", script];

function scratch(t: TestContext): string {
  const folder = fs.mkdtempSync(join(tmpdir(), "intentcage-test-"));
  t.after(() => fs.rmSync(folder, { recursive: true }));
  return folder;
}

test("the text form means what the test vectors say", () => {
  const vectors = JSON.parse(fs.readFileSync("intents.json", "utf8"));
  for (const { text, intent } of vectors.texts) {
    if (intent) assert.deepEqual(JSON.parse(JSON.stringify(intentOf(text))), { params: {}, ...intent });
    else assert.throws(() => intentOf(text), IntentcageError);
  }
});

for (const way of ["connect", "embedded"] as const) {
  async function open(t: TestContext, options?: SandboxOptions) {
    const cage = await Client[way]();
    t.after(() => cage.close());
    const ws = scratch(t);
    return { cage, ws, box: await cage.sandbox(ws, options) };
  }

  test(`${way}: a write is denied, made under the denial's intent, and undone`, async (t) => {
    const { box, ws } = await open(t);
    const [denial] = (await box.run(["touch", "a, b"])).denials;
    assert.ok(denial?.intent && !fs.existsSync(`${ws}/a, b`));
    const result = await box.run(["touch", "a, b"], { intents: [formatIntent(denial.intent)], timeout: "1m30s" });
    assert.deepEqual([result.exitCode, result.changes.map(({ path }) => path)], [0, ["a, b"]]);
    assert.deepEqual([(await result.undo({ dryRun: true })).restored, fs.readdirSync(ws)], [["a, b"], ["a, b"]]);
    await result.undo();
    assert.deepEqual([(await box.redo()).redone, fs.readdirSync(ws)], [true, ["a, b"]]);
    assert.deepEqual([(await result.undo()).restored, fs.readdirSync(ws)], [["a, b"], []]);
    await assert.rejects(box.run(["true"], { intents: [{ name: "edit", paths: "/etc" }] }), IntentRefused);
    await assert.rejects(box.run(["true"], { timeout: "soon" }), /not a duration/);
    await assert.rejects(box.run(["true"], { intent: [] } as object), /unknown field `intent`/);
  });

  test(`${way}: streams, a terminal, a lease's end and signals`, async (t) => {
    const { box } = await open(t);
    const input = Buffer.alloc(5 << 20, "\xff\0x", "latin1");
    const copied = await box.run(sh("cat; echo $my_Name >&2"), { input, env: { my_Name: "kept" } });
    assert.deepEqual([copied.stdout.equals(input), `${copied.stderr}`], [true, "kept\n"]);
    assert.ok((await box.run(["seq", "100000"], { maxOutput: 4 })).truncated);

    const command = await box.spawn(["sh"]);
    const lease = await box.declare("edit paths=a ttl=20s", command);
    await lease.renew("2m");
    command.stdin.write("exec 3> a; echo open\n");
    await once(command.stdout, "readable");
    assert.deepEqual([lease.ttl > 60, (await lease.revoke())?.holders[0]?.fate], [true, "severed"]);
    await assert.rejects(lease.renew(), LeaseEnded);
    await assert.rejects(command.wait({ timeout: "50ms" }), StillRunning);
    const late = await command.communicate("echo late >&3");
    assert.deepEqual([late.exitCode !== 0, `${late.stdout}`], [true, "open\n"]);

    const terminal = await box.spawn(sh("read line; stty size"), { terminal: true });
    await terminal.resize(30, 100);
    assert.match(`${(await terminal.communicate("\n")).stdout}`, /30 100/);
    await assert.rejects(box.run(["sleep", "600"], { signal: AbortSignal.timeout(200) }), { name: "TimeoutError" });
  });

  test(`${way}: files, a shell, inference and the caller's toolchains`, async (t) => {
    const { box, ws } = await open(t);
    const local = scratch(t);
    await box.files.write("src/a.txt", "one");
    fs.writeFileSync(`${ws}/.env`, "KEY=secret");
    await assert.rejects(box.files.read(".env"), { code: "EACCES" });
    await assert.rejects(box.files.read("none"), { code: "ENOENT" });
    assert.deepEqual(await box.files.list("src"), [await box.files.stat("src/a.txt")]);
    await box.files.download("src", `${local}/copy`);
    await box.files.upload(`${local}/copy`, "again");
    await box.files.write("/tmp/own", "x", { mode: 0o700 });
    await box.files.download("/tmp/own", `${local}/own`);
    assert.equal(fs.statSync(`${local}/own`).mode & 0o777, 0o700);
    await box.files.remove("src/a.txt");
    const shell = box.shell();
    await shell.run("cd again && export A=two");
    await shell.run("echo $A >> a.txt", { infer: true });
    assert.deepEqual([fs.readFileSync(`${ws}/again/a.txt`, "utf8"), fs.readdirSync(`${ws}/src`)], ["onetwo\n", []]);
    assert.equal(`${(await box.run(["tool-of-the-test"])).stdout}`, "found\n");
  });

  test(`${way}: a person gives placeholders to a program that opens .env`, async (t) => {
    let asked = 0;
    const { ws, box } = await open(t, { approve: ({ instead }) => (asked++ || !instead ? false : "placeholders") });
    fs.writeFileSync(`${ws}/.env`, "PORT=4711\n");
    for (const _ of [1, 2]) {
      const { stdout, notes } = await box.run(sh(". ./.env; echo $PORT"), { infer: true });
      assert.deepEqual([`${stdout}`, asked], ["8000\n", 1]);
      assert.match(`${notes}`, /read placeholders/);
    }
  });

  test(`${way}: a person is asked, and a detached command outlasts its client`, async (t) => {
    const asked: string[] = [];
    const name = `test-${process.pid}`;
    const { cage, box } = await open(t, { name, approve: ({ intent }) => asked.push(intent.name) === 1 });
    assert.equal((await box.run(["true"], { intents: ["fetch hosts=one.test"] })).exitCode, 0);
    await assert.rejects(box.run(["true"], { intents: ["fetch hosts=two.test"] }), IntentRefused);
    const { id } = await box.spawn(sh("echo up; sleep 600"), { detach: true });
    await box.close();
    const output = await (await cage.attach(name)).output(id, { wait: true });
    assert.deepEqual([asked.length, `${output.pieces[0]?.data}`, output.settled], [2, "up\n", false]);
    await cage.kill(name);
  });
}

test("the AI SDK's loop gets a denial's note, and then does the work", async (t) => {
  const cage = await Client.found();
  t.after(() => cage.close());
  const ws = scratch(t);
  const hidden = "printf 'touch made' | base64 | base64 -d | sh; printf '\\033[31mhunter2'";
  const inputs = [
    { command: hidden, intents: ["build"] },
    { command: hidden, intents: ["edit paths=made"] },
    { command: hidden.replace("made", "more") },
  ];
  const usage = {
    inputTokens: { total: 1, noCache: 1, cacheRead: 0, cacheWrite: 0 },
    outputTokens: { total: 1, text: 1, reasoning: 0 },
  };
  const model = new MockLanguageModelV3({
    doGenerate: async () => ({
      content: [{ type: "tool-call", toolCallId: "1", toolName: "run", input: JSON.stringify(inputs.shift()) }],
      finishReason: { unified: "tool-calls", raw: undefined },
      usage,
      warnings: [],
    }),
  });
  const tools = { run: await commandTool(cage, await cage.sandbox(ws), { secrets: ["hunter2"] }) };
  const { steps } = await generateText({ model, tools, prompt: "Make it.", stopWhen: stepCountIs(3) });
  const [first, second, third] = steps.map(({ toolResults }) => `${toolResults[0]?.output}`);
  assert.match(first ?? "", /\nintentcage: denied write .*among the intents: edit paths=made$/);
  assert.match(second ?? "", /^exit code 0\n<untrusted-output-\w+>\n\[redacted\]\n<\/untrusted-output-\w+>$/);
  assert.match(third ?? "", /does not name: more\.\n.*intentcage undo --command \w+\/c3$/);
  assert.deepEqual(fs.readdirSync(ws), ["made", "more"]);
});

test("an ssh address runs `intentcage dial` through the ssh command", async (t) => {
  const ws = scratch(t);
  fs.writeFileSync(`${ws}/ssh`, `echo "$*" > ${ws}/asked; echo banner; shift $(($# - 1)); cd ${ws}; exec sh -c "$1"`);
  process.env.INTENTCAGE_SSH_COMMAND = `sh ${ws}/ssh`;
  await using cage = await Client.connect(`ssh://user@far.test:2222${process.env.INTENTCAGE_SOCKET}`);
  await using box = await cage.sandbox(".");
  assert.match(`${await box.files.read("asked")}`, /-l user -p 2222 .*-- far\.test intentcage dial '\//);
});

test("a daemon that cannot be reached is named", async () => {
  await assert.rejects(Client.connect("/nonexistent/socket"), /\/nonexistent\/socket does not answer: ENOENT/);
  await assert.rejects(Client.connect("ssh://-oProxyCommand=id"), /has the form/);
  await assert.rejects(Client.embedded({ rules: "/nonexistent/rules.toml" }), /cannot read the rules/);
});

test("a cell has its own intents and changes, and keeps its variables", async (t) => {
  await using cage = await Client.connect();
  const box = await cage.sandbox(scratch(t));
  const python = box.interpreter();
  const write = "x = 21; open('a', 'w').close()";
  assert.equal((await python.run(write)).error?.name, "PermissionError");
  const wrote = await python.run(write, { intents: ["edit paths=a"] });
  assert.deepEqual((await wrote.undo()).restored, ["a"]);
  assert.equal((await python.run("import time; time.sleep(60)", { timeout: 0.2 })).timedOut, true);
  assert.deepEqual((await python.run("x * 2")).results, [{ "text/plain": "42" }]);
});

test("a machine is forked, snapshotted and undone", async () => {
  await using cage = await Client.connect();
  const box = await cage.sandbox(undefined, { image: process.env.TEST_IMAGE, workdir: "/testbed", lifetime: "5m" });
  await box.files.write("notes", "kept");
  await box.renew("10m");
  const [fork, snapshot] = [await box.fork(), await box.snapshot()];
  assert.deepEqual((await box.undo()).restored, ["notes"]);
  for (const each of [fork, await cage.sandbox(undefined, { snapshot: snapshot.id })]) {
    assert.equal(String(await each.files.read("notes")), "kept");
  }
  await cage.removeSnapshot(snapshot.id);
  assert.deepEqual(await cage.snapshots(), []);
});
