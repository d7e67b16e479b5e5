// Whose memory a session is. OpenClaw names the sender only after the context is built, so the session key decides.

const DIRECT = /^agent:[^:]+:([^:]+:){0,2}(direct|dm):/;
const NEVER = /:(group|channel):|:incognito-/;

/** The user id, or undefined wherever more than one person may be talking or listening. */
export function personOf(settings, config, sessionKey, hasStranger) {
  if (typeof sessionKey !== "string" || NEVER.test(sessionKey)) return undefined;
  const named = Object.hasOwn(settings.sessions ?? {}, sessionKey) ? settings.sessions[sessionKey] : undefined;
  if (DIRECT.test(sessionKey)) return named;
  if (hasStranger) return undefined;
  return named ?? (isOwners(config, sessionKey) ? settings.user : undefined);
}

export function isFromStranger(message) {
  // What OpenClaw itself puts in the user's place, such as a subagent's report, has another provenance.
  const isFromPerson = (message?.provenance?.kind ?? "external_user") === "external_user";
  return isFromPerson && message?.__openclaw?.senderIsOwner === false;
}

function isOwners(config, sessionKey) {
  const name = /^agent:[^:]+:(.+)$/.exec(sessionKey)?.[1] ?? "";
  if (name.startsWith("explicit:")) return true;
  // By default, everyone's direct messages go to the main session.
  const session = config?.session ?? {};
  const routes = [{ dmScope: "main", ...session }, ...(config?.bindings ?? []).map((binding) => binding.session ?? {})];
  const isShared = routes.some((route) => route.dmScope === "main" || route.groupScope === "main");
  return name === (session.mainKey ?? "main") && !isShared;
}
