import { randomUUID } from "node:crypto";
import { Command, Lease, type Place, type Result, type Undone, type UndoOptions, undo } from "./command.js";
import { IntentcageError } from "./errors.js";
import { Files } from "./files.js";
import type * as wire from "./interface.js";
import type { CellOptions, CommandOptions, ForkOptions, RunOptions } from "./options.js";
import { type Duration, type Intent, intentOf, seconds } from "./values.js";
import { Closing, type Connections } from "./wire.js";

async function spawn(place: Place, argv: string[], options: CommandOptions, shell?: string): Promise<Command> {
  // What is left goes to the daemon, which refuses an option that it does not know.
  const { intents, timeout, terminal, detach, ...rest } = options;
  const { command, leases } = await place.connections.call("Spawn", {
    ...rest,
    sandbox: place.sandbox,
    argv,
    intents: intents?.map(intentOf),
    timeout: seconds(timeout),
    terminal: terminal === true ? { rows: 24, columns: 80 } : terminal || undefined,
    carried: true,
    detached: detach,
    shell,
  });
  return new Command(place, command, leases, Boolean(detach));
}

async function run(place: Place, argv: string[], options: RunOptions, shell?: string): Promise<Result> {
  const { input, maxOutput, signal, ...rest } = options;
  signal?.throwIfAborted();
  const command = await spawn(place, argv, rest, shell);
  const kill = () => command.kill().catch(() => {});
  signal?.addEventListener("abort", kill);
  if (signal?.aborted) await kill();
  const result = await command.communicate(input, maxOutput).finally(() => signal?.removeEventListener("abort", kill));
  signal?.throwIfAborted();
  return result;
}

/** Keeps its folder, variables and functions. Each script is a command of its own, with its own leases. */
export class Shell extends Closing {
  readonly #place: Place;

  constructor(
    place: Place,
    readonly name: string,
  ) {
    super();
    this.#place = place;
  }

  spawn(script: string, options: CommandOptions = {}): Promise<Command> {
    return spawn(this.#place, ["bash", "-c", script], options, this.name);
  }

  run(script: string, options: RunOptions = {}): Promise<Result> {
    return run(this.#place, ["bash", "-c", script], options, this.name);
  }

  async cwd(): Promise<string> {
    return (await this.#place.connections.call("GetShell", { sandbox: this.#place.sandbox, shell: this.name })).cwd;
  }

  async close(): Promise<void> {
    await this.#place.connections.call("EndShell", { sandbox: this.#place.sandbox, shell: this.name });
  }
}

export type Cell = wire.Outcome &
  Omit<wire.Methods["RunCell"][1], "outcome"> & { undo(options?: UndoOptions): Promise<Undone> };

/** Jupyter's kernel for Python. It keeps its variables and open files, and each cell has its own leases. */
export class Interpreter extends Closing {
  readonly #place: Place;
  readonly #which: { sandbox: string; interpreter: string };

  constructor(place: Place, interpreter: string) {
    super();
    this.#place = place;
    this.#which = { sandbox: place.sandbox, interpreter };
  }

  async run(code: string, options: CellOptions = {}): Promise<Cell> {
    const { intents, timeout, signal, ...rest } = options;
    signal?.throwIfAborted();
    const interrupt = () => this.interrupt().catch(() => {});
    signal?.addEventListener("abort", interrupt);
    const request = { ...rest, ...this.#which, code, intents: intents?.map(intentOf), timeout: seconds(timeout) };
    const { outcome, ...cell } = await this.#place.connections
      .call("RunCell", request)
      .finally(() => signal?.removeEventListener("abort", interrupt));
    return { ...outcome, ...cell, undo: (how) => undo(this.#place, { command: outcome.selector }, how) };
  }

  async interrupt(): Promise<void> {
    await this.#place.connections.call("InterruptCell", this.#which);
  }

  async close(): Promise<void> {
    await this.#place.connections.call("EndInterpreter", this.#which);
  }
}

/** Work that is kept from the host. */
export class Stage {
  readonly #connections: Connections;

  constructor(
    connections: Connections,
    readonly name: string,
  ) {
    this.#connections = connections;
  }

  async changes(paths?: string[]): Promise<wire.Change[]> {
    return (await this.#connections.call("stage.ListChanges", { stage: this.name, paths })).changes;
  }

  /** What is refused stays staged. */
  apply(options: Omit<UndoOptions, "dryRun"> = {}): Promise<wire.Methods["stage.Apply"][1]> {
    return this.#connections.call("stage.Apply", { stage: this.name, ...options });
  }

  async discard(): Promise<boolean> {
    return (await this.#connections.call("stage.Discard", { stage: this.name })).found;
  }

  async checkpoint(): Promise<void> {
    await this.#connections.call("stage.Checkpoint", { stage: this.name });
  }

  async rollback(): Promise<void> {
    await this.#connections.call("stage.RollBack", { stage: this.name });
  }
}

export class Sandbox extends Closing {
  readonly id: string;
  readonly workspace: string;
  readonly warnings: string[];
  readonly isolation: string;
  /** The digest of its image, if it has one. */
  readonly image?: string;
  readonly files: Files;
  readonly stage?: Stage;
  readonly #place: Place;

  /** Ends every command and lease in it or, if it has a name, only detaches. */
  readonly close: () => Promise<void>;

  /** A new machine with this one's files, labels and settings, and none of its processes. */
  readonly fork: (options?: ForkOptions) => Promise<Sandbox>;
  /** It had stopped, and was started again from its files. Its processes, shells and leases have gone. */
  readonly restarted: boolean;
  /** A machine has a history of its own, with the steps from before it was last started. */
  readonly #all: Partial<wire.Selector>;

  constructor(
    connections: Connections,
    created: wire.Methods["Attach"][1],
    fork: (options: ForkOptions) => Promise<Sandbox>,
    close: () => Promise<void>,
  ) {
    super();
    this.fork = (options = {}) => fork(options);
    this.restarted = created.restarted;
    this.#all = created.machine ? { sandbox: undefined, machine: created.sandbox, since: 0 } : {};
    ({ sandbox: this.id, workspace: this.workspace, warnings: this.warnings } = created);
    this.#place = { connections, sandbox: this.id, workspace: this.workspace };
    this.close = close;
    this.isolation = created.isolation;
    this.image = created.image ?? undefined;
    this.files = new Files(created, (argv, options) => this.run(argv, options));
    this.stage = created.stage ? new Stage(connections, created.stage) : undefined;
  }

  spawn(argv: string[], options: CommandOptions = {}): Promise<Command> {
    return spawn(this.#place, argv, options);
  }

  run(argv: string[], options: RunOptions = {}): Promise<Result> {
    return run(this.#place, argv, options);
  }

  /** With a name, it is the same shell for every client of this sandbox. */
  shell(name: string = randomUUID()): Shell {
    return new Shell(this.#place, name);
  }

  /** The same one for every client of this sandbox. Its first cell starts it, on the sandbox's `python3`. */
  interpreter(name = "python"): Interpreter {
    return new Interpreter(this.#place, name);
  }

  /** Keeps what it has changed in its image, and its labels. */
  async snapshot(): Promise<wire.Snapshot> {
    return (await this.#place.connections.call("systems.TakeSnapshot", { sandbox: this.id })).snapshot;
  }

  /** It lasts for so long from now. */
  async renew(lifetime: Duration): Promise<void> {
    await this.#place.connections.call("RenewSandbox", { sandbox: this.id, lifetime: seconds(lifetime) ?? 0 });
  }

  /** A lease for one running command or, without `command`, for the whole sandbox. */
  async declare(intent: Intent, command?: Command): Promise<Lease> {
    const asked = { sandbox: this.id, intent: intentOf(intent), command: command?.id };
    return new Lease(this.#place, (await this.#place.connections.call("Declare", asked)).lease);
  }

  async detached(): Promise<string[]> {
    return (await this.#place.connections.call("streams.ListDetached", { sandbox: this.id })).commands;
  }

  /** A detached command's output from the byte `since` on. With `wait`, once there is some, or it has ended. */
  async output(command: string, { since = 0, wait = false } = {}) {
    const read = await this.#place.connections.call("streams.Read", {
      sandbox: this.id,
      command,
      since,
      atOnce: !wait,
    });
    return { ...read, pieces: read.pieces.map(({ stream, data }) => ({ stream, data: Buffer.from(data, "base64") })) };
  }

  async changes(paths?: string[]): Promise<wire.Step[]> {
    const selector = { workspace: this.workspace, sandbox: this.id, ...this.#all };
    return (await this.#place.connections.call("history.ListSteps", { selector, paths })).steps;
  }

  async undo(options?: UndoOptions): Promise<Undone> {
    if (this.stage)
      throw new IntentcageError("a staged sandbox has changed nothing on the host. Use stage.rollback().");
    return undo(this.#place, this.#all, options);
  }

  /** Takes the last undo in its workspace back. */
  redo(options?: Omit<UndoOptions, "paths">): Promise<Undone> {
    return undo(this.#place, { sandbox: undefined, machine: this.#all.machine }, { ...options, redo: true });
  }

  /** For what the model saw elsewhere. */
  async label(labels: string[], why?: string): Promise<void> {
    await this.#place.connections.call("oversight.Label", { sandbox: this.id, labels, why });
  }
}
