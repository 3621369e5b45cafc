// A reply's Markdown as a view. markdown-it only parses: its tokens are turned into elements here, so
// HTML in a reply stays text. A picture on the web becomes a link, as loading it would tell its host
// whatever the model put in the address.

import { h } from "./dom.js";
import markdownIt from "./markdown-it.js";

const parser = markdownIt({ linkify: true, breaks: true });
const ASSET = /^asset:(?:\/\/)?([\w-]+)$/;
const MARK = /⸢(\d+)⸣/; // punctuation, so that emphasis beside it still closes
const MARKS = /⸢\d+⸣|%E2%B8%A2\d+%E2%B8%A3/g;
const MOST_PARSED = 1000;
const parsed = new Map();

function tokensOf(text) {
  if (parsed.size > MOST_PARSED) parsed.clear();
  if (!parsed.has(text)) parsed.set(text, parser.parse(text, {}));
  return parsed.get(text);
}

export function externalLink(href, ...words) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return h("span", {}, words);
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, words);
}

// The keys of the files that the text shows as `![](asset:KEY)`.
export function embeddedKeys(text) {
  const images = tokensOf(text).flatMap((token) => token.children ?? []).filter(({ type }) => type === "image");
  return images.flatMap((image) => ASSET.exec(image.attrGet("src"))?.[1] ?? []);
}

// The text with a mark after each cited stretch. `end` counts code points.
export function withMarks(text, citations) {
  const letters = [...text];
  for (let { end, number } of citations) {
    end = Math.min(end, letters.length);
    while (end > 0 && /^[\s|]$/.test(letters[end - 1])) end -= 1; // stay inside a paragraph or a cell
    const closesCode = /(```|~~~)$/.test(letters.slice(Math.max(end - 3, 0), end).join(""));
    if (end > 0 && !closesCode && !letters[end - 1].includes(`⸢${number}⸣`)) letters[end - 1] += `⸢${number}⸣`;
  }
  return letters.join("");
}

// `show` has three functions: `file(key, alt)`, `fileLink(key, words)` and `mark(number)`.
export function markdown(text, show) {
  return elements(tokensOf(text), show);
}

function elements(tokens, show) {
  const open = [[]];
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting > 0) open.push([token]);
    else if (token.nesting === 0) open.at(-1).push(leaf(token, show));
    else {
      const [opening, ...inside] = open.pop();
      open.at(-1).push(container(opening, inside, show));
    }
  }
  return open[0];
}

function container(token, inside, show) {
  if (token.tag === "a") {
    const href = token.attrGet("href").replace(MARKS, "");
    const key = ASSET.exec(href)?.[1];
    return key ? show.fileLink(key, inside) : externalLink(href, inside);
  }
  if (token.tag === "table") return h("div", { class: "wide", tabindex: 0 }, h("table", {}, inside));
  const alignment = token.attrGet("style")?.replace("text-align:", "");
  return h(token.tag, { start: token.attrGet("start"), class: alignment }, inside);
}

function leaf(token, show) {
  const plain = token.content.replace(MARKS, "");
  switch (token.type) {
    case "inline":
      return elements(token.children, show);
    case "image": {
      const key = ASSET.exec(token.attrGet("src"))?.[1];
      return key ? show.file(key, plain) : externalLink(token.attrGet("src"), plain || "Picture");
    }
    case "fence":
    case "code_block":
      return h("pre", { tabindex: 0 }, h("code", {}, plain));
    case "code_inline":
      return h("code", {}, plain);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return h(token.tag);
    default:
      return token.content.split(MARK).map((piece, index) => (index % 2 ? show.mark(Number(piece)) : piece));
  }
}
