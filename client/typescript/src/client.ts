import { existsSync } from "node:fs";
import { resolve } from "node:path/posix";
import type * as wire from "./interface.js";
import type { Approve, Choice, ForkOptions, SandboxOptions } from "./options.js";
import { type Route, socketRoute, sshCommand, tunnelRoute } from "./routes.js";
import { Sandbox } from "./sandbox.js";
import { intentOf, seconds } from "./values.js";
import { Closing, type Connection, Connections } from "./wire.js";

const DEFAULT_SOCKET = "/run/intentcage/daemon.sock";

function answerTo(request: wire.Request, choice: Choice): wire.Methods["oversight.Answer"][0] {
  if (choice === true) return { request: request.id, allow: true };
  if (choice === "once" || choice === "sandbox" || choice === "workspace") {
    const scope = choice === "workspace" && !request.outsideMandate ? "sandbox" : choice;
    return { request: request.id, allow: true, scope };
  }
  const here = request.by === "use" && (choice === "workspace-placeholders" || choice === "workspace-no");
  const placeholders = request.instead && (choice === "placeholders" || choice === "workspace-placeholders");
  const scope = here ? "workspace" : undefined;
  return { request: request.id, allow: false, scope, placeholders: placeholders || undefined };
}

/** Puts each request to the callback, one at a time, until the connection closes. A callback that throws says no. */
async function keepAsking(connection: Connection, sandbox: string, approve: Approve): Promise<never> {
  let known: string[] = [];
  for (;;) {
    const { requests } = await connection.call("oversight.ListRequests", { sandbox, known });
    known = requests.map(({ id }) => id).filter((id) => known.includes(id));
    const request = requests.find(({ id }) => !known.includes(id));
    if (!request) continue;
    known.push(request.id);
    const choice = await (async () => approve(request))().catch(() => false);
    if (choice !== undefined) await connection.call("oversight.Answer", answerTo(request, choice)).catch(() => {});
  }
}

export class Client extends Closing {
  readonly #connections: Connections;
  readonly #boxes = new Set<Sandbox>();

  private constructor(route: Route) {
    super();
    this.#connections = new Connections(route);
  }

  /** To the daemon at `address`, at INTENTCAGE_SOCKET or at the default socket. `ssh://user@host` is one too. */
  static async connect(address = process.env.INTENTCAGE_SOCKET || DEFAULT_SOCKET): Promise<Client> {
    const far = address.startsWith("ssh://");
    const client = new Client(
      far ? await tunnelRoute(`the daemon at ${address}`, sshCommand(address)) : socketRoute(address),
    );
    await client.call("Ping", {}).catch(async (problem) => {
      await client.close();
      throw problem;
    });
    return client;
  }

  /** With a daemon of its own, which ends with this client. It needs `intentcage` on the PATH. */
  static async embedded({ rules }: { rules?: string } = {}): Promise<Client> {
    const command = ["intentcage", "dial", "--embedded", ...(rules ? [`--rules=${rules}`] : [])];
    const route = await tunnelRoute("the embedded daemon", command);
    return new Client({ ...route, cwd: () => process.cwd() });
  }

  /** Connected to the daemon that is set up or, where none is, embedded. */
  static found(): Promise<Client> {
    return process.env.INTENTCAGE_SOCKET || existsSync(DEFAULT_SOCKET) ? Client.connect() : Client.embedded();
  }

  /** Any method of the varlink interfaces, such as "oversight.Freeze". */
  call<M extends keyof wire.Methods>(method: M, parameters: wire.Methods[M][0]): Promise<wire.Methods[M][1]> {
    return this.#connections.call(method, parameters);
  }

  /** `workspace` is a folder of the host's: by default this one, and none with `workdir` or `snapshot`. */
  async sandbox(workspace?: string, options: SandboxOptions = {}): Promise<Sandbox> {
    const { stage, log, cache, addDirs, hostPorts, ...rest } = options;
    const folder = workspace ?? (rest.workdir === undefined && rest.snapshot === undefined ? "." : undefined);
    const { route } = this.#connections;
    return this.#create(rest, {
      workspace: folder === undefined ? undefined : resolve(route.cwd(), folder),
      environ: route.environ(),
      stage: stage === true ? "" : stage || undefined,
      logPath: log && resolve(route.cwd(), log),
      noCache: cache === false,
      addDirs: addDirs?.map((text) => text.replace(/^.*?(?=(:r[ow])?$)/s, (folder) => resolve(route.cwd(), folder))),
      hostPorts: hostPorts?.map(String),
    });
  }

  #create(options: ForkOptions, more: wire.Methods["CreateSandbox"][0]): Promise<Sandbox> {
    const { approve, mandate, idle, lifetime, ...rest } = options;
    const times = { idle: seconds(idle), lifetime: seconds(lifetime) };
    const request = { ...rest, ...more, ...times, mandate: mandate?.map(intentOf) };
    return this.#open((owner) => owner.call("CreateSandbox", request), options.name === undefined, approve);
  }

  attach(name: string, { approve }: { approve?: Approve } = {}): Promise<Sandbox> {
    return this.#open((owner) => owner.call("Attach", { name }), false, approve);
  }

  async #open(
    ask: (owner: Connection) => Promise<wire.Methods["Attach"][1]>,
    owned: boolean,
    approve?: Approve,
  ): Promise<Sandbox> {
    const owner = this.#connections.take();
    const listener = approve && this.#connections.take();
    const hangUp = () => {
      owner.close();
      listener?.close();
    };
    try {
      const created = await ask(owner);
      const { sandbox } = created;
      if (listener) {
        await listener.call("oversight.ListRequests", { sandbox }); // now the daemon knows of us
        keepAsking(listener, sandbox, approve).catch(() => {});
      }
      const fork = (options: ForkOptions) => this.#create(options, { fork: sandbox });
      const box: Sandbox = new Sandbox(this.#connections, created, fork, async () => {
        if (this.#boxes.delete(box) && owned) await owner.call("CloseSandbox", { sandbox }).catch(() => {});
        hangUp();
      });
      this.#boxes.add(box);
      return box;
    } catch (problem) {
      hangUp();
      throw problem;
    }
  }

  async snapshots(): Promise<wire.Snapshot[]> {
    return (await this.call("systems.ListSnapshots", {})).snapshots;
  }

  async removeSnapshot(snapshot: string): Promise<void> {
    await this.call("systems.RemoveSnapshot", { snapshot });
  }

  async sandboxes(): Promise<wire.SandboxState[]> {
    return (await this.call("oversight.List", {})).sandboxes;
  }

  rules(): Promise<wire.Methods["oversight.GetRules"][1]> {
    return this.call("oversight.GetRules", {});
  }

  /** `sandbox` is an id or a name. */
  async kill(sandbox: string): Promise<void> {
    await this.call("CloseSandbox", { sandbox });
  }

  async close(): Promise<void> {
    for (const box of [...this.#boxes]) await box.close();
    await this.#connections.close();
  }
}
