// Loads the installed plugin, makes the calls listed on stdin, and prints what they gave.

import { json } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const { config, calls } = await json(process.stdin);
const { default: register } = await import(pathToFileURL(`${config.plugins.load.paths[0]}/index.js`));
const warnings = [];
let newEngine, newTool;
register({
  config,
  pluginConfig: config.plugins.entries["secure-memory"].config,
  logger: { warn: (text) => warnings.push(text) },
  registerContextEngine: (_id, factory) => (newEngine = factory),
  registerTool: (factory) => (newTool = factory),
});

const results = [];
for (const [method, params] of calls) {
  const result = method === "recall" ? newTool(params)?.execute("call", params) : newEngine({ config })[method](params);
  results.push((await result) ?? null);
}
console.log(JSON.stringify({ results, warnings }));
