// A command with its streams, and a lease.
import { constants } from "node:os";
import { Readable, Writable } from "node:stream";
import type * as wire from "./interface.js";
import { type Duration, seconds } from "./values.js";
import { Closing, type Connections } from "./wire.js";

export const MAX_OUTPUT = 16 * 2 ** 20;
const PIECE = 1 << 20;

export type Undone = wire.Methods["history.Undo"][1];
export type UndoOptions = { paths?: string[]; force?: boolean; dryRun?: boolean };
export type Result = wire.Outcome & {
  stdout: Buffer;
  stderr: Buffer;
  truncated: boolean;
  undo(options?: UndoOptions): Promise<Undone>;
};

/** The sandbox that a command or a lease is in. */
export interface Place {
  connections: Connections;
  sandbox: string;
  workspace: string;
}

export function undo(
  place: Place,
  chosen: Partial<wire.Selector>,
  options?: UndoOptions & { redo?: boolean },
): Promise<Undone> {
  const selector = { workspace: place.workspace, sandbox: place.sandbox, ...chosen };
  const searchPath = place.connections.route.environ()?.PATH;
  return place.connections.call("history.Undo", { selector, searchPath, ...options });
}

export class Lease extends Closing {
  readonly id: string;
  readonly intent: string;
  /** The port on the host's loopback for each published port of the sandbox. */
  readonly published: Record<string, number>;
  ttl: number;
  readonly #place: Place;

  constructor(place: Place, lease: wire.Lease) {
    super();
    this.#place = place;
    ({ id: this.id, intent: this.intent, ttl: this.ttl, published: this.published } = lease);
  }

  async renew(ttl?: Duration): Promise<void> {
    const { connections, sandbox } = this.#place;
    this.ttl = (await connections.call("Renew", { sandbox, lease: this.id, ttl: ttl?.toString() })).lease.ttl;
  }

  /** Resolves once the kernel has confirmed that nothing holds what the lease gave. */
  async revoke(): Promise<wire.LeaseEnd | undefined> {
    const { connections, sandbox } = this.#place;
    return (await connections.call("Revoke", { sandbox, lease: this.id })).end ?? undefined;
  }

  async undo(options?: UndoOptions): Promise<Undone> {
    await this.revoke();
    return undo(this.#place, { lease: this.id }, options);
  }

  close(): Promise<unknown> {
    return this.revoke();
  }
}

export class Command {
  readonly leases: Lease[];
  readonly stdin: Writable;
  readonly stdout: Readable;
  readonly stderr: Readable;
  readonly #place: Place;
  readonly #ids: { sandbox: string; command: string };
  readonly #settled: Promise<void>;
  #outcome?: wire.Outcome;
  #wake = () => {};
  #take?: (stream: number, data: Buffer) => void;

  constructor(
    place: Place,
    readonly id: string,
    leases: wire.Lease[],
    detached: boolean,
  ) {
    this.#place = place;
    this.#ids = { sandbox: place.sandbox, command: id };
    this.leases = leases.map((lease) => new Lease(place, lease));
    this.stdin = new Writable({
      write: (data: Buffer, _, done) => this.#write(data).finally(done),
      final: (done) => this.#close(0).finally(done),
    });
    const output = () => new Readable({ highWaterMark: PIECE, read: () => this.#wake() });
    this.stdout = output().on("close", () => this.#wake());
    this.stderr = output().on("close", () => this.#wake());
    this.#settled = new Promise((settle) => {
      (detached ? Promise.resolve() : this.#carry(settle))
        .catch(() => {}) // the sandbox has ended, which `wait` tells
        .finally(() => {
          this.stdout.push(null);
          this.stderr.push(null);
          settle();
        });
    });
  }

  async #write(data: Buffer): Promise<void> {
    for (let at = 0; at < data.length; at += PIECE) {
      const piece = { ...this.#ids, data: data.toString("base64", at, at + PIECE) };
      if (!(await this.#place.connections.call("streams.Write", piece).catch(() => undefined))?.open) return;
    }
  }

  async #close(stream: number): Promise<void> {
    await this.#place.connections.call("streams.Close", { ...this.#ids, stream }).catch(() => {});
  }

  async #carry(settle: () => void): Promise<void> {
    const full = (stream: Readable) => !stream.destroyed && stream.readableLength >= stream.readableHighWaterMark;
    for (let ended = false; !ended; ) {
      const output = await this.#place.connections.call("streams.Read", this.#ids);
      for (const { stream, data } of output.pieces) {
        const target = stream === 1 ? this.stdout : this.stderr;
        if (this.#take) this.#take(stream, Buffer.from(data, "base64"));
        else if (target.destroyed) await this.#close(stream);
        else target.push(Buffer.from(data, "base64"));
      }
      if (output.settled) settle();
      ended = output.ended;
      while (!this.#take && (full(this.stdout) || full(this.stderr))) {
        await new Promise<void>((resolve) => {
          this.#wake = resolve;
        });
      }
    }
  }

  /** Until it has exited and its leases have ended. After `timeout` it throws StillRunning, and the command runs on. */
  async wait({ timeout }: { timeout?: Duration } = {}): Promise<Result> {
    const asked = { ...this.#ids, timeout: seconds(timeout) };
    this.#outcome ??= (await this.#place.connections.call("Wait", asked)).outcome;
    const nothing = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0), truncated: false };
    return { ...this.#outcome, ...nothing, undo: (options) => undo(this.#place, { command: this.id }, options) };
  }

  /** Sends `input`, waits, and gives the first `maxOutput` bytes of each output that have not been read yet. */
  async communicate(input: string | Uint8Array = "", maxOutput = MAX_OUTPUT): Promise<Result> {
    const kept = [this.stdout, this.stderr].map(() => ({ parts: [] as Buffer[], size: 0 }));
    const take = (stream: number, data: Buffer) => {
      const into = kept[stream - 1];
      if (!into) return;
      if (into.size < maxOutput) into.parts.push(data.subarray(0, maxOutput - into.size));
      into.size += data.length;
    };
    take(1, this.stdout.read() ?? Buffer.alloc(0));
    take(2, this.stderr.read() ?? Buffer.alloc(0));
    this.#take = take;
    this.#wake();
    if (!this.stdin.writableEnded) this.stdin.end(input);
    const result = await this.wait();
    await this.#settled;
    this.#take = () => {}; // a background process may write on, and must not wait for us
    const [stdout = result.stdout, stderr = result.stderr] = kept.map(({ parts }) => Buffer.concat(parts));
    return { ...result, stdout, stderr, truncated: kept.some(({ size }) => size > maxOutput) };
  }

  async sendSignal(signal: number | NodeJS.Signals): Promise<void> {
    const number = typeof signal === "number" ? signal : constants.signals[signal];
    await this.#place.connections.call("Signal", { ...this.#ids, signal: number });
  }

  /** Ends its whole process tree. */
  kill(): Promise<void> {
    return this.sendSignal(9);
  }

  /** Those so far, while it runs. Neither a later call nor its result has them again. */
  async takeDenials(): Promise<wire.Denial[]> {
    return (await this.#place.connections.call("TakeDenials", this.#ids)).denials;
  }

  async resize(rows: number, columns: number): Promise<void> {
    await this.#place.connections.call("streams.Resize", { ...this.#ids, size: { rows, columns } });
  }
}
