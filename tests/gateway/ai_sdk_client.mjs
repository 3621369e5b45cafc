// What useChat does, without React. It plays the steps on stdin, and prints the chat after each.
// Usage: node ai_sdk_client.mjs FOLDER_WITH_NODE_MODULES URL
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [folder, api] = process.argv.slice(2);
const ai = await import(pathToFileURL(createRequire(`${folder}/`).resolve("ai")));

let stopAt;
const state = {
  status: "ready",
  messages: [],
  snapshot: (value) => structuredClone(value),
  pushMessage(message) { this.messages = [...this.messages, message]; },
  popMessage() { this.messages = this.messages.slice(0, -1); },
  replaceMessage(index, message) {
    this.messages = this.messages.with(index, structuredClone(message));
    if (stopAt && JSON.stringify(message).includes(stopAt)) chat.stop();
  },
};
class Chat extends ai.AbstractChat {}
const transport = new ai.DefaultChatTransport({ api, headers: { authorization: "Bearer alice" } });
const chat = new Chat({ id: "c", state, transport });

const seen = [];
for (const step of JSON.parse(readFileSync(0, "utf8"))) {
  stopAt = step.stopAt;
  if (step.regenerate) await chat.regenerate();
  else if ("approved" in step) {
    const { approval } = chat.lastMessage.parts.find((part) => part.state === "approval-requested");
    await chat.addToolApprovalResponse({ id: approval.id, approved: step.approved });
    await chat.sendMessage();
  } else {
    const messageId = chat.messages[step.edit]?.id;
    await chat.sendMessage({ text: step.text, files: step.files, messageId });
  }
  seen.push({ count: chat.messages.length, parts: structuredClone(chat.lastMessage.parts), error: chat.error?.message ?? null });
}
console.log(JSON.stringify(seen));
