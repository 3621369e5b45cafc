// What the page tells people. The library's own messages are written for programmers, so the page
// chooses its words by an error's code.

import { token } from "./api.js";

const UNREADABLE = "That file could not be read. It may be damaged.";
const MODEL_DOWN = "The model's service did not answer.";
const TOO_LARGE = "That is too large. Try something smaller.";
const PROBLEMS = {
  offline: "The server cannot be reached.",
  client_timeout: "The connection was too slow.",
  too_many_requests: "That was too much at once. Wait a moment.",
  session_busy: "Another answer is still being written here.",
  history: "This conversation has changed in the meantime.",
  not_found: "That no longer exists.",
  asset_not_found: "That file has been deleted.",
  too_large: TOO_LARGE,
  media_limit: TOO_LARGE,
  context_overflow: "That is more than the model can read at once.",
  media: UNREADABLE,
  damaged_media: UNREADABLE,
  unsupported_media: "This assistant cannot read that kind of file.",
  media_rejected: "The model would not take one of the files.",
  content_filter: "The model's service refused this content.",
  refused: "That was refused.",
  low_confidence: "The recording was too unclear to understand.",
  limit: "A limit was reached before this could finish.",
  rate_limit: "The model's service is busy. Wait a moment.",
  provider: "The model's service failed.",
  provider_connection: MODEL_DOWN,
  provider_timeout: MODEL_DOWN,
  output: "The model's answer could not be used.",
  microphone: "The microphone could not be opened. Allow this page to use it.",
};

export function explain({ code, message }) {
  if (code === "refused" && message) return message; // the application's own words for its users
  if (code !== "unauthenticated") return PROBLEMS[code] ?? "Something went wrong on the server.";
  return token()
    ? "This link no longer works. If the server was restarted, open the new address that it printed."
    : "You are not signed in. Sign in, or open the whole address that the server printed.";
}

// Sending the same file again would not help.
export const isAboutTheFile = ({ code }) => ["media", "damaged_media", "unsupported_media", "too_large"].includes(code);

export const ENDINGS = {
  length: "The answer was cut off at its length limit.",
  refusal: "The model declined to answer.",
  unknown: "The model stopped for an unknown reason, so its answer may be incomplete.",
};

// Those steps down that change what the model knew. A smaller or converted copy is not one.
export function degradationNotice({ kind }, name) {
  return {
    omitted: name ? `The model did not get all of ${name}.` : "Some material had to be left out.",
    text: `The model got only the words of ${name ?? "a file"}.`,
    trimmed: "The model no longer sees all of this long conversation.",
    fallback: "A service was not available, so this was done another way.",
  }[kind];
}

export function fileSize(bytes) {
  if (bytes < 1e6) return `${Math.ceil(bytes / 1e3)} kB`;
  return `${(bytes / 1e6).toFixed(1)} MB`;
}
