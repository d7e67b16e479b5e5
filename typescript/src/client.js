// A client of the HTTP API. The OpenClaw plugin runs this very file, so it stays JavaScript and imports only Node.

import http from "node:http";
import https from "node:https";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

/** @import { CallOptions, Handle, Request, Result } from "./calls.js" */
/** @typedef {import("./calls.js").Memory} Memory */
/** @typedef {import("./generated.js").ErrorCode} ErrorCode */
/** @typedef {import("./generated.js").components["schemas"]} Schemas */
/** @typedef {{ status?: number, headers: http.IncomingHttpHeaders, body: string }} Response */

/**
 * @typedef {object} ClientOptions
 * @property {number} [timeoutSeconds] The longest that a call may take, with its retries. 120 by default.
 * @property {number} [retrySeconds] For how long to repeat a request that was turned away untouched. 5 by default.
 * @property {string | Buffer} [tlsCa] The authorities to trust instead of Node's, as PEM.
 * @property {boolean} [allowPlainHttp] Allow `http://` beyond loopback.
 */

const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;
const TENANT = /^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$/;
const SNAKE_CASE = /^[a-z][a-z_]{0,63}$/;
// Where every copy of `@opentelemetry/api` 1.x finds what the program has registered. An import would be a dependency.
const OPENTELEMETRY = Symbol.for("opentelemetry.js.api.1");
// Less than the server keeps an idle connection, so that no request is sent on one that is closing.
const IDLE_MILLISECONDS = 4000;
// Node's timers fire at once beyond 2^31 milliseconds.
const MOST_SECONDS = 2_000_000;

/** Every failure. It never holds content, a query, an id or the token. */
export class VaultError extends Error {
  name = "VaultError";

  /**
   * @param {ErrorCode} code
   * @param {string} message
   * @param {{ hint?: string, status?: number, retryAfterSeconds?: number }} [details]
   */
  constructor(code, message, { hint, status, retryAfterSeconds } = {}) {
    super(message);
    this.code = code;
    this.hint = hint;
    /** The HTTP status, if the error is the server's. */
    this.status = status;
    this.retryAfterSeconds = retryAfterSeconds;
  }
}

/** A vault behind a server, as a credential sees it. */
export class Client {
  #url;
  #token;
  #agent;
  #timeoutSeconds;
  #retrySeconds;

  /**
   * @param {string | undefined} url
   * @param {string | undefined | (() => string | Promise<string>)} token A function is asked before each request.
   * @param {ClientOptions} [options]
   */
  constructor(url, token, { timeoutSeconds = 120, retrySeconds = 5, tlsCa, allowPlainHttp = false } = {}) {
    this.#url = checkedUrl(url, allowPlainHttp);
    if (typeof token !== "function") authorization(token);
    if (!(timeoutSeconds > 0 && timeoutSeconds <= MOST_SECONDS && retrySeconds >= 0)) {
      throw invalid(`It must hold that 0 < timeoutSeconds <= ${MOST_SECONDS}, and 0 <= retrySeconds.`);
    }
    this.#token = token;
    this.#timeoutSeconds = timeoutSeconds;
    this.#retrySeconds = Math.min(retrySeconds, timeoutSeconds);
    // Not `fetch` or the global agent: the host's proxy would get the token and the content.
    const { Agent } = this.#url.protocol === "https:" ? https : http;
    this.#agent = new Agent({ keepAlive: true, timeout: IDLE_MILLISECONDS, ca: tlsCa });
  }

  /**
   * A handle on a person's memory. Nothing is sent until one of its methods is called. It stays with the store that it
   * first meets, and so fails with `erased` once the person has been erased.
   *
   * @param {string} tenant
   * @param {string} user
   * @param {Omit<Handle, "user" | "shared_memory">} [options] `recall` and `context` also read the `shared` ones.
   * @returns {Memory}
   */
  memory(tenant, user, options = {}) {
    return this.#handle(tenant, { ...options, user, shared_memory: undefined });
  }

  /**
   * A handle on the memory of a team or an agent, with the same methods as a person's. The credential must name it.
   *
   * @param {string} tenant
   * @param {string} name
   * @param {Pick<Handle, "purpose" | "binding">} [options]
   * @returns {Memory}
   */
  sharedMemory(tenant, name, options = {}) {
    return this.#handle(tenant, { ...options, user: undefined, shared_memory: name });
  }

  /** @type {(tenant: string, given: Handle) => Memory} */
  #handle(tenant, given) {
    const path = this.#pathOf(tenant);
    // All are named, so that no argument of a call can lead to another memory.
    const handle = {
      purpose: undefined,
      temporary: undefined,
      shared: undefined,
      ...given,
      binding: given.binding ?? undefined,
    };
    /** @type {Promise<unknown>} */
    let previous = Promise.resolve();

    /** @type {(method: string, args?: object, options?: CallOptions) => Promise<unknown>} */
    const call = (method, args, { signal } = {}) => {
      const send = async () => {
        const answer = await this.#call(`${path}/memory/${method}`, () => ({ ...args, ...handle }), signal);
        handle.binding ??= answer.binding ?? undefined;
        return answer.result;
      };
      // Until there is a binding, each write would start a temporary memory of its own.
      return handle.temporary && !handle.binding ? (previous = previous.then(send, send)) : send();
    };

    const known = {
      get binding() {
        return handle.binding;
      },
    };
    // The methods are known from the types alone. With a `then`, the handle would pass for a promise.
    return new Proxy(/** @type {Memory} */ (known), {
      get: (target, name) =>
        typeof name === "string" && SNAKE_CASE.test(name) && name !== "then" && !(name in target)
          ? call.bind(undefined, name)
          : Reflect.get(target, name),
    });
  }

  /**
   * Erases a person, with the token of a data protection officer, and gives the signed receipt.
   *
   * @param {string} tenant
   * @param {Request<"erase">} args
   * @param {CallOptions} [options]
   * @returns {Promise<Result<"erase">>}
   */
  async erase(tenant, args, { signal } = {}) {
    const { result } = await this.#call(`${this.#pathOf(tenant)}/erase`, () => args, signal);
    return /** @type {Result<"erase">} */ (result);
  }

  /**
   * Destroys a shared memory, with the token of a data protection officer, and gives the signed receipt.
   *
   * @param {string} tenant
   * @param {Request<"erase_shared">} args
   * @param {CallOptions} [options]
   * @returns {Promise<Result<"erase_shared">>}
   */
  async eraseShared(tenant, args, { signal } = {}) {
    const { result } = await this.#call(`${this.#pathOf(tenant)}/erase_shared`, () => args, signal);
    return /** @type {Result<"erase_shared">} */ (result);
  }

  /** Ends the open connections. An idle one does not keep the process alive, so this is optional. */
  close() {
    this.#agent.destroy();
  }

  /** @param {string} tenant The only text of the caller's that is ever in a path. */
  #pathOf(tenant) {
    if (typeof tenant !== "string" || !TENANT.test(tenant)) {
      throw invalid("A tenant's name has up to 64 letters, digits, dots, hyphens and underscores.");
    }
    return `${this.#url.pathname.replace(/\/+$/, "")}/v1/tenants/${tenant}`;
  }

  /**
   * @param {string} path
   * @param {() => object} body Asked for each try, since another call may have brought the binding meanwhile.
   * @param {AbortSignal} [signal]
   */
  async #call(path, body, signal) {
    signal?.throwIfAborted();
    const stop = new AbortController();
    const stopped = new Promise((_, reject) => (stop.signal.onabort = () => reject(stop.signal.reason)));
    const abort = () => stop.abort(signal?.reason);
    const timer = setTimeout(() => stop.abort(unreachable("timeout")), 1000 * this.#timeoutSeconds);
    signal?.addEventListener("abort", abort);
    try {
      // The race also ends the wait for a token function that hangs.
      return answerIn(await Promise.race([stopped, this.#repeat(path, body, stop.signal)]));
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", abort);
    }
  }

  /** @type {(path: string, body: () => object, signal: AbortSignal) => Promise<Response>} */
  async #repeat(path, body, signal) {
    const lastTryAt = performance.now() + 1000 * this.#retrySeconds;
    for (;;) {
      const token = typeof this.#token === "function" ? await this.#token() : this.#token;
      const headers = { authorization: authorization(token), "content-type": "application/json", ...currentTrace() };
      const options = { method: "POST", path, headers, signal, agent: this.#agent };
      signal.throwIfAborted();
      const response = await post(this.#url, options, encoded(body()));
      // Only the server knows that it has not begun the work. Anything else, sent again, could double a write.
      const isSafe = [429, 503].includes(response.status ?? 0) && response.headers["x-safe-to-repeat"] === "true";
      const [asked, left] = [1000 * (retryAfterSeconds(response) ?? 0), lastTryAt - performance.now()];
      if (!isSafe || !asked || asked > left) return response;
      // Callers who were turned away together should not come back together.
      await sleep(Math.min(asked + 1000 * Math.random(), left), undefined, { signal });
    }
  }
}

/** @type {(url: URL, options: http.RequestOptions, body: string) => Promise<Response>} */
async function post(url, options, body) {
  const { request } = url.protocol === "https:" ? https : http;
  try {
    /** @type {http.IncomingMessage} */
    const response = await new Promise((resolve, reject) =>
      request(url, options, resolve).on("error", reject).end(body),
    );
    return { status: response.statusCode, headers: response.headers, body: await text(response) };
  } catch (error) {
    // Node's own error may carry the bytes of the answer.
    throw unreachable(/** @type {NodeJS.ErrnoException} */ (error).code);
  }
}

/** @type {(response: Response) => { result: unknown, binding?: string | null }} */
function answerIn(response) {
  const { status, body } = response;
  let answer;
  try {
    answer = JSON.parse(body);
  } catch {
    // The parser's complaint would quote the body.
  }
  if (status === 200 && answer?.result !== undefined) return answer;
  const { code, message, hint } = answer ?? {};
  if (status === 200 || ![code, message, hint].every((part) => typeof part === "string") || !SNAKE_CASE.test(code)) {
    throw new VaultError("server_unreachable", `The answer (HTTP ${status}) is not that of a secure-memory server.`);
  }
  throw new VaultError(code, message, { hint, status, retryAfterSeconds: retryAfterSeconds(response) });
}

/** @param {Response} response */
function retryAfterSeconds({ headers }) {
  return /^\d{1,9}$/.test(headers["retry-after"] ?? "") ? Number(headers["retry-after"]) : undefined;
}

/** @param {object} body */
function encoded(body) {
  try {
    return JSON.stringify(body, function (key, value) {
      // NaN and an invalid Date would travel as null, which means "not given": a `ttl` of null keeps an entry for good.
      const turnsNull = typeof value === "number" ? !Number.isFinite(value) : value === null && this[key] !== null;
      // These would travel as `{}`, whatever they hold.
      if (turnsNull || value instanceof Map || value instanceof Set) throw new RangeError();
      return value;
    });
  } catch {
    throw invalid("An argument holds a value that JSON cannot carry.");
  }
}

/** The header for the caller's current OpenTelemetry span, if it has one. Its baggage is free text, and stays here. */
function currentTrace() {
  const { context, propagation } = Reflect.get(globalThis, OPENTELEMETRY) ?? {};
  /** @type {Record<string, string>} */
  const all = {};
  if (context) propagation?.inject(context.active(), all, { set: Reflect.set });
  return all.traceparent ? { traceparent: all.traceparent } : {};
}

/** @param {unknown} token */
function authorization(token) {
  if (typeof token === "string" && /^[!-~]+$/.test(token.trim())) return `Bearer ${token.trim()}`;
  throw new VaultError("unauthenticated", "The token is empty, or holds characters that no token has.");
}

/** @type {(given: string | undefined, allowPlainHttp: boolean) => URL} */
function checkedUrl(given = "", allowPlainHttp) {
  const url = URL.canParse(given) ? new URL(given) : undefined;
  if (!url || !["http:", "https:"].includes(url.protocol) || url.username || url.password || url.search) {
    throw invalid("The URL must be http:// or https:// and a host, with no user name and no query.");
  }
  if (url.protocol === "http:" && allowPlainHttp !== true && !LOOPBACK.test(url.hostname)) {
    throw invalid("Plain HTTP is for loopback only. Use https://, or pass allowPlainHttp.");
  }
  return url;
}

/** @param {string} message */
const invalid = (message) => new VaultError("invalid_input", message);

const unreachable = (cause = "unknown") =>
  new VaultError("server_unreachable", `The server did not answer (${cause}).`);
