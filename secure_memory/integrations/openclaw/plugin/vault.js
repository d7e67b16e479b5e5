// Calling a method of Memory: over HTTP, or through a process that opens an embedded vault. Both take the same body.

import { spawn } from "node:child_process";
import { readFile } from "node:fs/promises";
import http from "node:http";
import https from "node:https";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";

const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;
const TIMEOUT_SECONDS = 10;
// After its answer, the process goes on with summaries and entries.
const PROCESS_SECONDS = 300;

/** Resolves to `{ result }` or to `{ code }`, in time. It never rejects, and a code never holds anyone's text. */
export async function call(settings, method, body) {
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), 1000 * (settings.timeoutSeconds ?? TIMEOUT_SECONDS));
  const late = new Promise((resolve) => stop.signal.addEventListener("abort", () => resolve('{"code":"timeout"}')));
  try {
    const send = settings.url ? post : run;
    const request = JSON.stringify({ purpose: settings.purpose, ...body });
    const answer = JSON.parse(await Promise.race([late, send(settings, method, request, stop.signal)]));
    if (answer.result) return { result: answer.result };
    return { code: /^[a-z_]{1,40}$/.exec(answer.code ?? "")?.[0] ?? "unreachable" };
  } catch {
    return { code: "unreachable" };
  } finally {
    clearTimeout(timer);
  }
}

async function post(settings, method, body, signal) {
  const url = new URL(`${settings.url.replace(/\/+$/, "")}/v1/tenants/${settings.tenant}/memory/${method}`);
  if (url.protocol !== "https:" && !LOOPBACK.test(url.hostname)) return '{"code":"invalid_url"}';
  // Read at each call, so that it can be replaced. A token is ASCII, however its file was saved.
  const token = (await readFile(settings.tokenFile, "latin1")).replace(/[^!-~]/g, "");
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const ca = settings.tlsCa && (await readFile(settings.tlsCa));
  // Not `fetch`, which follows redirects and shares the host's proxy.
  const { request } = url.protocol === "https:" ? https : http;
  return new Promise((resolve, reject) => {
    request(url, { method: "POST", headers, ca, signal, agent: false }, (response) => resolve(text(response)))
      .on("error", reject)
      .end(body);
  });
}

function run(settings, method, body, signal) {
  const [program, ...options] = settings.command;
  return new Promise((resolve, reject) => {
    const child = spawn(program, [...options, `--tenant=${settings.tenant}`, method], {
      stdio: ["pipe", "pipe", "ignore"],
      signal,
      killSignal: "SIGKILL",
    });
    const overdue = setTimeout(() => child.kill("SIGKILL"), 1000 * PROCESS_SECONDS).unref();
    child.on("error", reject).on("close", () => {
      clearTimeout(overdue);
      reject(new Error("no answer"));
    });
    child.stdin.on("error", () => {}).end(body);
    createInterface({ input: child.stdout }).once("line", (line) => {
      resolve(line);
      child.stdout.destroy();
      child.unref();
    });
  });
}
