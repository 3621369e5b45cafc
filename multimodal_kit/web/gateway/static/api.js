// The gateway's routes. A token, if there is one, comes in the address as #token=...

const given = new URLSearchParams(location.hash.slice(1)).get("token");
if (given) {
  sessionStorage.token = given;
  history.replaceState(null, "", location.pathname + location.search);
}

export async function request(method, path, options = {}) {
  const headers = sessionStorage.token ? { authorization: `Bearer ${sessionStorage.token}` } : {};
  const response = await fetch(path, { method, headers, ...options });
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({ message: `HTTP ${response.status}` }));
  throw Object.assign(new Error(failure.message), { refused: true });
}

export const json = async (...call) => (await request(...call)).json();

export async function* events(path, form) {
  const response = await request("POST", path, { body: JSON.stringify(form) });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
