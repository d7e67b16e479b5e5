import assert from "node:assert/strict";
import { test } from "node:test";
import { inspect } from "node:util";

import { context, propagation, trace } from "@opentelemetry/api";
import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { Client, VaultError } from "secure-memory";

import { agentToken, dpoToken, url } from "./server.js";
import { client, erase, newPerson, relay, said, stored } from "./support.js";

const message = said("We chose Adyen.");

test("what is stored comes back by recall and in the context", async () => {
  const { memory } = newPerson();
  assert.equal(await memory.add({ session: "s1", message, id: "m1" }), "m1");
  await memory.remember({ text: "Lives in Linz", key: "home" });
  assert.equal((await memory.recall({ query: "Adyen" }))[0].text, message.content);
  assert.match((await memory.context({ session: "s2", query: "Adyen" })).text, /^> .*We chose Adyen/m);
  assert.deepEqual(await memory.profile(), { home: "Lives in Linz" });
});

test("metadata comes back, and `where` filters by it", async () => {
  const { memory } = newPerson();
  const [small, large] = [50, 250].map((amount) => ({ channel: "chat", amount }));
  await memory.add({ session: "s1", message: said("A small refund."), metadata: small });
  await memory.add_many({ session: "s1", messages: [{ raw: said("A large refund."), metadata: large }] });
  await memory.remember({ text: "Prefers vouchers", metadata: large });
  const found = async (call) => (await call).map(({ metadata }) => metadata);
  const where = { amount: { $gte: 100 } };
  assert.deepEqual(await found(memory.recall({ query: "refund", layers: ["archive"], where })), [large]);
  assert.deepEqual(await found(memory.messages({ session: "s1", where: { amount: 50 } })), [small]);
  assert.deepEqual(await found(memory.entries({ where: { channel: "mail" } })), []);
  await assert.rejects(memory.entries({ where: { amount: { $near: 1 } } }), { code: "invalid_input" });
});

test("a person's handle reads the shared memories that it and the credential name, and writes to none", async () => {
  const { user, memory } = newPerson();
  const [team, both] = [client.sharedMemory("acme", "closing"), client.memory("acme", user, { shared: ["closing"] })];
  await team.remember({ text: "Refunds go through Adyen" });
  await both.remember({ text: "Wants refunds by post" });
  const sources = async (one) => (await one.recall({ query: "refunds" })).map(({ shared }) => shared).sort();
  assert.deepEqual([await sources(both), await sources(memory)], [["closing", null], [null]]);
  assert.match((await both.context({ session: "s1", query: "refunds" })).text, /Adyen/);
  assert.equal((await team.entries()).length, 1);
  for (const other of [client.sharedMemory("acme", "legal"), client.memory("acme", user, { shared: ["legal"] })]) {
    await assert.rejects(other.recall({ query: "refunds" }), { code: "forbidden" });
  }
  await new Client(url, dpoToken).eraseShared("acme", { name: "closing" });
  await assert.rejects(team.entries(), { code: "erased" });
  assert.deepEqual(await sources(both), [null]);
});

test("ids stay text, and never reach a path", async (t) => {
  const way = await relay(t);
  const ids = ["a/b", "a%2Fb", "..", "%2F", "?x#y", "Žofie 山田 🙂"];
  for (const id of ids) await way.client.memory("acme", id).add({ session: id, id, message: said(id) });
  for (const id of ids) assert.deepEqual(await stored(id, id), [said(id)]);
  assert.deepEqual(new Set(way.requests.map(({ path }) => path)), new Set(["/v1/tenants/acme/memory/add"]));
  for (const tenant of [...ids, "", "acme\n", undefined]) {
    assert.throws(() => way.client.memory(tenant, "alice"), { code: "invalid_input" });
    await assert.rejects(way.client.erase(tenant, { user: "alice" }), { code: "invalid_input" });
  }
  assert.equal(way.client.memory("acme", "alice")["../erase"], undefined);
});

test("a handle stays with the store that it first met", async () => {
  const { user, memory } = newPerson();
  await memory.add({ session: "s1", message });
  const reader = client.memory("acme", user);
  await reader.sessions();
  const continued = client.memory("acme", user, { binding: memory.binding });
  await erase(user);
  assert.deepEqual(await stored(user), []);
  await client.memory("acme", user).add({ session: "s1", message: said("A new start.") });
  for (const old of [memory, reader, continued]) {
    await assert.rejects(old.add({ session: "s1", message, binding: null }), { code: "erased", status: 410 });
    await assert.rejects(old.recall({ query: "start" }), { code: "erased" });
  }
  assert.deepEqual(await stored(user), [said("A new start.")]);
});

test("an argument cannot lead to another memory", async () => {
  const [mine, other] = [newPerson(), newPerson()];
  await mine.memory.add({ session: "s1", message, user: other.user, temporary: true, purpose: "other" });
  await mine.memory.recall({ query: "Adyen", shared: ["legal"], shared_memory: "legal" });
  await assert.rejects(client.memory("acme", undefined, { shared_memory: "payments" }).sessions(), { status: 422 });
  await assert.rejects(client.sharedMemory("acme").add({ session: "s1", message, user: other.user }), { status: 422 });
  assert.deepEqual([await stored(mine.user), await stored(other.user)], [[message], []]);
});

test("first writes at the same time share one temporary memory", async () => {
  const { user } = newPerson();
  const memory = client.memory("acme", user, { temporary: true });
  await Promise.all([1, 2, 3].map(() => memory.add({ session: "s1", message })));
  assert.deepEqual([(await memory.messages({ session: "s1" })).length, await stored(user)], [3, []]);
  assert.equal(await memory.discard(), null);
});

test("a handle can be awaited and printed without a request or its user id", async (t) => {
  const way = await relay(t);
  const memory = await way.client.memory("acme", "alice");
  assert.doesNotMatch(inspect(memory) + JSON.stringify(memory), /alice/);
  assert.ok(!inspect(way.client).includes(agentToken));
  assert.deepEqual(way.requests, []);
});

test("a call carries the current trace, and not its baggage", async (t) => {
  const way = await relay(t);
  const { memory } = newPerson(way.client);
  await memory.sessions();
  new NodeTracerProvider().register();
  t.after(() => [context, propagation, trace].forEach((api) => api.disable()));
  const span = trace.getTracer("agent").startSpan("turn");
  const baggage = propagation.createBaggage({ user: { value: "Heron" } });
  await context.with(propagation.setBaggage(trace.setSpan(context.active(), span), baggage), () => memory.sessions());
  await memory.sessions();
  const { traceId, spanId } = span.spanContext();
  const sent = way.requests.map(({ headers }) => headers.traceparent);
  assert.deepEqual(sent, [undefined, `00-${traceId}-${spanId}-01`, undefined]);
  assert.doesNotMatch(JSON.stringify(way.requests), /Heron/);
});

test("an error has the server's code and hint, and none of the caller's text", async () => {
  const { user, memory } = newPerson();
  await memory.add({ session: "Heron", message, id: "Heron" });
  const circle = {};
  circle.Heron = circle;
  for (const [code, status, call] of [
    ["message_conflict", 409, () => memory.add({ session: "Heron", message: said("Heron"), id: "Heron" })],
    ["invalid_input", 422, () => memory.recall({ query: "Heron", Heron: 1 })],
    ["unknown_route", 404, () => memory.no_such_call()],
    ["forbidden", 403, () => client.erase("acme", { user })],
    ["unauthenticated", 401, () => new Client(url, async () => "Heron").memory("acme", user).sessions()],
    ["invalid_input", undefined, () => memory.add({ session: "s1", message: circle })],
    ["invalid_input", undefined, () => memory.remember({ text: "Heron", ttl: NaN })],
  ]) {
    const error = await call().then(assert.fail, (thrown) => thrown);
    assert.ok(error instanceof VaultError);
    assert.deepEqual([error.code, error.status, Boolean(error.hint)], [code, status, Boolean(status)]);
    assert.doesNotMatch(inspect(error), new RegExp(`Heron|${user}`));
  }
});

test("a value that JSON would turn into nothing is refused before any request", async (t) => {
  const way = await relay(t);
  const { memory } = newPerson(way.client);
  // The last is how date libraries write an invalid time.
  for (const lost of [new Date("soon"), Infinity, new Map([["a", 1]]), new Set(["a"]), { toJSON: () => null }]) {
    for (const args of [{ valid_until: lost }, { metadata: { deep: [lost] } }]) {
      const call = memory.remember({ text: "On leave", ...args });
      await assert.rejects(call, { name: "VaultError", code: "invalid_input" });
    }
  }
  assert.deepEqual(way.requests, []);
  const until = new Date("2099-01-02T03:04:05Z");
  const entry = await memory.remember({ text: "On leave", valid_until: until, key: null, ttl: undefined });
  assert.deepEqual(new Date(entry.valid_until), until);
});

test("settings that are wrong or unsafe are refused at once", () => {
  for (const bad of [undefined, "vault", "ftp://vault.invalid", "http://vault.invalid", "https://a:b@vault.invalid"]) {
    assert.throws(() => new Client(bad, "token"), { code: "invalid_input" });
  }
  assert.doesNotThrow(() => new Client("http://vault.invalid", "token", { allowPlainHttp: true }));
  for (const token of [undefined, "", "a\r\nb"])
    assert.throws(() => new Client(url, token), { code: "unauthenticated" });
  for (const options of [{ timeoutSeconds: 0 }, { timeoutSeconds: Infinity }, { retrySeconds: NaN }]) {
    assert.throws(() => new Client(url, "token", options), { code: "invalid_input" });
  }
});
