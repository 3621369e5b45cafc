// The gateway's routes. Every failure is thrown as a `Problem`, whose code `words.js` explains.

// Several gateways may share an origin, and so its storage.
export const storageName = (...parts) => JSON.stringify([location.pathname, ...parts]);

export class Problem extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

// A token comes in the address as #token=... It is kept, so that a new tab has it too.
export function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!given) return;
  localStorage.setItem(storageName("token"), given);
  history.replaceState(null, "", location.pathname + location.search);
}

export const token = () => localStorage.getItem(storageName("token"));

function unreachable() {
  throw new Problem({ code: "offline" });
}

async function request(method, path, body, headers = {}) {
  if (token()) headers.authorization = `Bearer ${token()}`;
  if (body && !(body instanceof Blob)) body = JSON.stringify(body);
  const response = await fetch(path, { method, headers, body }).catch(unreachable);
  if (response.ok) return response;
  // What is not the gateway's own error comes from a proxy in front of it.
  const fromProxy = { code: { 401: "unauthenticated", 413: "too_large" }[response.status] ?? "offline" };
  throw new Problem(await response.json().catch(() => fromProxy));
}

export const json = async (...call) => (await request(...call)).json().catch(unreachable);

export async function startOfText(url, bytes) {
  const response = await request("GET", url, null, { range: `bytes=0-${bytes - 1}` });
  return response.text().catch(unreachable);
}

export async function* events(...call) {
  const response = await request(...call);
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read().catch(unreachable)).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
