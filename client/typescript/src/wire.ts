// varlink calls. A connection answers one at a time, so calls that overlap each have their own.
import type { Duplex } from "node:stream";
import { errorOf, IntentcageError } from "./errors.js";
import { type Methods, OPAQUE } from "./interface.js";
import type { Route } from "./routes.js";

const LARGEST_CALL = 8 * 2 ** 20;
const LARGEST_REPLY = 256 * 2 ** 20;
const IDLE_CONNECTIONS = 8;

const camel = (name: string) => name.replace(/_(\w)/g, (_, letter) => letter.toUpperCase());
const snake = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

function respelt(value: unknown, spell: (name: string) => string): unknown {
  if (Array.isArray(value)) return value.map((each) => respelt(each, spell));
  if (value === null || typeof value !== "object") return value;
  const fields = Object.entries(value);
  return Object.fromEntries(
    fields.map(([key, each]) => [spell(key), OPAQUE.has(camel(key)) ? each : respelt(each, spell)]),
  );
}

export class Connection {
  readonly #stream: Duplex;
  readonly #name: string;
  readonly #chunks: AsyncIterator<Buffer>;
  #cause = "";

  constructor(route: Route) {
    this.#name = route.name;
    this.#stream = route.dial().on("error", (problem: NodeJS.ErrnoException) => {
      this.#cause = `: ${problem.code ?? problem.message}`;
    });
    this.#chunks = this.#stream[Symbol.asyncIterator]();
  }

  async call<M extends keyof Methods>(method: M, parameters: Methods[M][0]): Promise<Methods[M][1]> {
    const call = `${JSON.stringify({ method: `io.intentcage.${method}`, parameters: respelt(parameters, snake) })}\0`;
    if (Buffer.byteLength(call) > LARGEST_CALL) throw new IntentcageError(`a call has at most ${LARGEST_CALL} bytes`);
    this.#stream.write(call);
    const parts: Buffer[] = [];
    for (let size = 0; parts.at(-1)?.at(-1) !== 0; ) {
      const { value } = await this.#chunks.next().catch(() => ({ value: undefined }));
      if (!value || size > LARGEST_REPLY) throw new IntentcageError(`${this.#name} does not answer${this.#cause}`);
      parts.push(value);
      size += value.length;
    }
    const reply = JSON.parse(Buffer.concat(parts).subarray(0, -1).toString());
    if (reply.error) throw errorOf(reply.error, reply.parameters ?? {});
    return respelt(reply.parameters ?? {}, camel) as Methods[M][1];
  }

  close(): void {
    this.#stream.destroy();
  }
}

export class Connections {
  readonly #idle: Connection[] = [];
  readonly #busy = new Set<Connection>();
  #closed = false;

  constructor(readonly route: Route) {}

  take(): Connection {
    if (this.#closed) throw new IntentcageError("the client is closed");
    return this.#idle.pop() ?? new Connection(this.route);
  }

  async call<M extends keyof Methods>(method: M, parameters: Methods[M][0]): Promise<Methods[M][1]> {
    const connection = this.take();
    this.#busy.add(connection);
    try {
      const reply = await connection.call(method, parameters);
      if (this.#idle.length < IDLE_CONNECTIONS && !this.#closed) this.#idle.push(connection);
      else connection.close();
      return reply;
    } catch (problem) {
      connection.close();
      throw problem;
    } finally {
      this.#busy.delete(connection);
    }
  }

  async close(): Promise<void> {
    this.#closed = true;
    for (const connection of [...this.#idle.splice(0), ...this.#busy]) connection.close();
    await this.route.close();
  }
}

/** `await using` closes it too. */
export abstract class Closing {
  abstract close(): Promise<unknown>;

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }
}
