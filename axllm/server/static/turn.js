// A turn is a question and its reply, as plain data. This file fills it in, sends it back and shows it.

import { copyButton, element } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = {
  stopped: "Stopped",
  failed: "Not finished",
  length: "Cut off at the length limit",
  runaway: "Cut off because it kept repeating itself",
};

// It counts as failed until the server says how it ended, which is what a reload in between must find.
export function newTurn(question, pictures, model) {
  return { question, pictures, model, answer: "", reasoning: "", ending: "failed", speed: [] };
}

export function isUnanswered({ answer, reasoning, ending }) {
  return !answer && !reasoning && ["failed", "stopped"].includes(ending);
}

export function addEvent(turn, event) {
  const [choice] = event.choices;
  turn.answer += choice?.delta.content ?? "";
  turn.reasoning += choice?.delta.reasoning_content ?? "";
  turn.ending = choice?.stop_reason ?? choice?.finish_reason ?? turn.ending;
  if (event.usage) turn.speed = speedOf(event.usage.completion_tokens, event.timings);
}

// By the server's clock, so that the network does not count.
function speedOf(tokens, timings) {
  const firstToken = `first after ${timings.time_to_first_token.toFixed(2)} s`;
  if (tokens === 1) return ["1 token", firstToken];
  return [`${timings.decode_tokens_per_second.toFixed(1)} tokens/s`, `${tokens} tokens`, firstToken];
}

export function questionMessage({ question, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

export function replyMessage({ answer, reasoning }) {
  return { role: "assistant", content: answer, reasoning_content: reasoning || undefined };
}

export class TurnView {
  constructor(turn) {
    const pictures = turn.pictures.map((src) => element("img", { src, alt: "Attached picture" }));
    this.turn = turn;
    this.summary = element("summary");
    this.reasoning = element("div", { class: "reasoning", dir: "auto" });
    this.fold = element("details", {}, [this.summary, this.reasoning]);
    this.answer = element("div", { class: "answer" });
    this.facts = element("span");
    this.copy = copyButton(() => turn.answer);
    this.root = element("article", { class: "turn" }, [
      element("div", { class: "question", dir: "auto" }, [...pictures, turn.question]),
      this.fold,
      this.answer,
      element("div", { class: "facts" }, [this.facts, this.copy]),
    ]);
  }

  draw(running) {
    const { model, answer, reasoning, ending, speed } = this.turn;
    this.root.setAttribute("aria-busy", running); // a screen reader then waits for the whole reply
    this.fold.hidden = !reasoning.trim();
    this.summary.textContent = running && !answer ? "Thinking…" : "Reasoning";
    this.reasoning.textContent = reasoning.trim();
    replaceChanged(this.answer, markdown(answer));
    this.copy.hidden = running || !answer;
    if (running) this.facts.textContent = answer || reasoning ? "" : `Waiting for ${model}…`;
    else this.facts.textContent = [ENDINGS[ending], model, ...speed.map(unbroken)].filter(Boolean).join(" · ");
  }
}

const unbroken = (text) => text.replaceAll(" ", "\u00a0");

// Blocks that are finished stay in place, so that text can be selected while the reply grows.
function replaceChanged(parent, blocks) {
  let same = 0;
  while (same < blocks.length && blocks[same].isEqualNode(parent.children[same] ?? null)) same++;
  while (parent.children.length > same) parent.lastChild.remove();
  parent.append(...blocks.slice(same));
}
