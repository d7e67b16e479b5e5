// A real OpenID provider on loopback. Each line on stdin changes it, and is answered by the requests it has had.
import { once } from "node:events";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [host, port] = process.argv.slice(2);
const state = { issuer: `http://${host}:${port}`, requests: [] };
let provider;

function build({ issuer, keys, redirects, audience, accounts }) {
  const secret = "a secret: +/%";
  const client = (client_id, rest) => ({ client_id, client_secret: secret, redirect_uris: redirects, ...rest });
  const machine = { grant_types: ["client_credentials"], response_types: [] };
  const open = { client_secret: undefined, token_endpoint_auth_method: "none" };
  return new Provider(issuer, {
    jwks: { keys },
    clients: [client("console"), client("open-console", open), client("chat-app"), client("support-bot", machine)],
    cookies: { keys: ["for tests"] },
    pkce: { required: () => true },
    claims: { openid: ["sub"], profile: ["preferred_username", "roles"] },
    conformIdTokenClaims: false,
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
    extraTokenClaims: (_, token) => accounts[token.accountId ?? token.clientId],
    features: {
      // Its own sign-in page loads fonts from the internet.
      devInteractions: { enabled: false },
      clientCredentials: { enabled: true },
      resourceIndicators: {
        enabled: true,
        getResourceServerInfo: (_, resource) => ({ scope: "memory", audience: resource, accessTokenFormat: "jwt" }),
      },
    },
    async loadExistingGrant({ oidc }) {
      const grant = new oidc.provider.Grant({ clientId: oidc.client.clientId, accountId: oidc.session.accountId });
      grant.addOIDCScope("openid profile");
      grant.addResourceScope(audience, "memory");
      await grant.save();
      return grant;
    },
  });
}

const server = createServer(async (request, response) => {
  state.requests.push(request.url.split("?")[0]);
  if (!request.url.startsWith("/interaction/")) return provider.callback()(request, response);
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    return response.end('<form method="post"><label>Account<input name="account"></label><button>Go on</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  await provider.interactionFinished(request, response, accountId ? { login: { accountId } } : { error: "access_denied" });
});

console.info = console.warn = () => {};
for await (const line of createInterface({ input: process.stdin })) {
  Object.assign(state, JSON.parse(line));
  if (state.is_away) {
    server.close();
    server.closeAllConnections();
  } else if (!server.listening) {
    await once(server.listen(port, host), "listening");
  }
  if (line !== "{}") provider = build(state);
  console.log(JSON.stringify({ issuer: state.issuer, requests: state.requests }));
}
process.exit();
