// The Markdown that models write, as elements. HTML and pictures stay the text that they are.

import { copyButton, element } from "./dom.js";

const MAX_DEPTH = 8; // of lists and quotes within each other
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}(-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}>(?: |$)/;
const ITEM = /^( *)(?:[-*]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MATH_OPENING = /^ *(\$\$|\\\[) *$/;
const MATH_CLOSING = /\$\$|\\\]/;
const WORD = /\p{L}{2}|\p{Script=Han}/u;

// Formatting must never change a formula or a path, so what is in doubt stays text. Underscores mark nothing.
// Stars open only before a word and close only after one: x**2, COUNT(*), src/*/*.js and 长*宽*高 keep theirs.
const BEFORE_STARS = /(?<before>^|[\s，。：；！？、“（])/.source;
const AFTER_STARS = /(?=$|\s|[.,:;!?)"']+(?:$|\s)|[^\0-\x7f])/.source;
const EMPHASES = [
  /\*\*\*(?<both>[^\s*/.][^*\n]*[^\s*/(])\*\*\*/,
  /\*\*(?<strong>[^\s*/.,)](?:.*?[^\s/(])??)\*\*/,
  /\*(?<em>[\p{L}"“](?:[^*\n=+/^]*[^\s*/(^_])?)\*(?![\p{L}\p{N}])/u,
];
const SPAN = new RegExp(
  [
    /(?<ticks>`{1,3})(?<code>[^`\n].*?)\k<ticks>/,
    new RegExp(`${BEFORE_STARS}(?:${EMPHASES.map(({ source }) => source).join("|")})${AFTER_STARS}`, "u"),
    /(?<picture>!?)\[(?<label>[^[\]\n]+)\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader below takes its block's lines off the front of `lines`.
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const made = [];
  while (lines.length) {
    if (lines[0].trim()) made.push(readerFor(lines)(lines, depth));
    else lines.shift();
  }
  return made;
}

function readerFor([line, next = ""]) {
  if (FENCE.test(line)) return codeBlock;
  if (MATH_OPENING.test(line)) return mathBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  // Without a word, "> 0" and "- 3x" may be lines of a formula. A numbered item keeps its number either way.
  if (QUOTE.test(line) && WORD.test(line)) return quote;
  if (ITEM.test(line) && (WORD.test(line) || line.match(ITEM)[2])) return list;
  if (line.includes("|") && TABLE_RULE.test(next)) return table;
  return paragraph;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.match(/^ */)[0].length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines) {
  const taken = takeWhile(lines, (line) => line.trim() && readerFor(lines) === paragraph);
  return element("p", { dir: "auto" }, spans(taken.join("\n")));
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 1, 6)}`, {}, spans(text));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(quoted, depth + 1));
}

function codeBlock(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const closing = new RegExp(`^ *${fence}+ *$`);
  const body = takeWhile(lines, (line) => !closing.test(line));
  lines.shift();
  const code = body.map((line) => dedent(line, indent.length)).join("\n");
  return element("div", { class: "code" }, [
    element("div", { class: "code-title" }, [element("span", {}, [language.trim()]), copyButton(() => code)]),
    element("pre", { tabindex: 0 }, [element("code", {}, [code])]),
  ]);
}

function mathBlock(lines) {
  const opening = lines.shift();
  const body = takeWhile(lines, (line) => !MATH_CLOSING.test(line));
  return element("p", {}, [[opening, ...body, ...lines.splice(0, 1)].join("\n")]);
}

function list(lines, depth) {
  const numberOf = (line) => line.match(ITEM)[2];
  const numbered = Boolean(numberOf(lines[0]));
  const items = [];
  while (lines.length && readerFor(lines) === list && Boolean(numberOf(lines[0])) === numbered) {
    const first = lines.shift();
    const [marker, indent] = first.match(ITEM);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const inner = [first.slice(marker.length), ...rest.map((line) => dedent(line, marker.length))];
    items.push(element("li", numbered ? { value: numberOf(first) } : {}, blocks(inner, depth + 1)));
  }
  return element(numbered ? "ol" : "ul", {}, items);
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||\|$/g, "").match(/(?:\\\||[^|])*\|?/g).slice(0, -1);
  return cells.map((cell) => cell.replace(/\|$/, "").replaceAll("\\|", "|").trim());
}

function table(lines) {
  const [head, ruler, ...body] = takeWhile(lines, (line) => line.includes("|"));
  const columns = cellsOf(ruler).length;
  const row = (line, tag) => {
    const cells = cellsOf(line);
    // Some of its bars belong to a formula, such as |x| or P(A|B), and nothing says which.
    if (cells.length > columns) return element("tr", {}, [element(tag, { colspan: columns }, [line])]);
    return element("tr", {}, cells.map((text) => element(tag, {}, spans(text))));
  };
  const rows = [row(head, "th"), ...body.map((line) => row(line, "td"))];
  return element("div", { class: "table", tabindex: 0 }, [element("table", {}, rows)]);
}

function spans(text) {
  const made = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    made.push(text.slice(end, match.index), match.groups.before ?? "", span(match));
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

function span(match) {
  const { code, both, strong, em, picture, label, url } = match.groups;
  if (code) return element("code", {}, [code]);
  if (both) return element("strong", {}, [element("em", {}, spans(both))]);
  if (strong) return element("strong", {}, spans(strong));
  if (em) return element("em", {}, spans(em));
  if (picture) return match[0];
  return element("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }, spans(label));
}
