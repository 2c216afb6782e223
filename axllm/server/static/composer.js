// The box in which a message is written and its pictures are attached.

import { element } from "./dom.js";
import { readPicture } from "./pictures.js";

const DOUBLE_TAP = 500; // milliseconds

const form = document.getElementById("composer");
const { message, attach, files, send, stop } = form.elements;
const attachments = document.getElementById("attachments");
const touchScreen = matchMedia("(pointer: coarse)");
const pictureOf = new WeakMap(); // by its button; reading `src` would copy it at every key press
let reading = Promise.resolve(); // of the pictures that were chosen last
let changed; // called when the user has changed the draft
let tapTimer;

export function listen({ onSend, onStop, onChange, onProblem, convert }) {
  changed = onChange;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await reading;
    if (!isEmpty()) onSend();
  });
  stop.addEventListener("click", ({ detail }) => {
    if (detail !== 2) onStop(); // a double click on Send may be slower than DOUBLE_TAP
  });
  message.addEventListener("input", fitHeight);
  message.addEventListener("input", onChange);
  message.addEventListener("keydown", (event) => {
    // An input method takes Enter to confirm its text. Safari shows that only by the key code.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || composing || event.shiftKey || touchScreen.matches) return;
    event.preventDefault();
    form.requestSubmit();
  });

  const addFiles = (chosen) => {
    onProblem(attach.hidden ? "This model does not take pictures." : "");
    for (const file of attach.hidden ? [] : chosen) {
      reading = reading
        .then(() => readPicture(file, convert))
        .then(addPicture)
        .then(onChange, (error) => onProblem(error.message));
    }
  };
  attach.addEventListener("click", () => files.click());
  files.addEventListener("change", () => {
    addFiles(files.files);
    files.value = ""; // so that the same file can be chosen again
  });
  message.addEventListener("paste", ({ clipboardData }) => {
    // Office programs copy a picture of the text along with it.
    if (clipboardData.files.length && !clipboardData.getData("text/plain")) addFiles(clipboardData.files);
  });
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    addFiles(event.dataTransfer.files);
  });
}

export function draft() {
  return { text: message.value, pictures: [...attachments.children].map((button) => pictureOf.get(button)) };
}

export function isEmpty() {
  return !message.value.trim() && !attachments.children.length;
}

export function take() {
  const taken = draft();
  message.value = "";
  attachments.replaceChildren();
  fitHeight();
  return taken;
}

// Puts a message that got no reply in front of whatever was written since.
export function giveBack({ text, pictures }) {
  const since = take();
  message.value = [text, since.text].filter(Boolean).join("\n");
  [...pictures, ...since.pictures].forEach(addPicture);
  fitHeight();
}

export function addText(text) {
  message.value = [message.value.trimEnd(), text].filter(Boolean).join(" ");
  fitHeight();
  changed();
  focus();
}

export function allowPictures(allowed) {
  attach.hidden = !allowed;
}

export function showRunning(running) {
  if ([send, stop].includes(document.activeElement)) focus();
  send.hidden = running;
  stop.hidden = !running;
  // The two buttons share a place, so the second half of a double tap would undo the first.
  send.disabled = stop.disabled = true;
  clearTimeout(tapTimer);
  tapTimer = setTimeout(() => (send.disabled = stop.disabled = false), DOUBLE_TAP);
}

export function focus() {
  if (!touchScreen.matches) message.focus(); // there, a keyboard would cover the reply
}

function addPicture(src) {
  const button = element("button", { type: "button", title: "Remove" }, [element("img", { src, alt: "Remove this picture" })]);
  button.addEventListener("click", () => {
    button.remove();
    changed();
    focus();
  });
  pictureOf.set(button, src);
  attachments.append(button);
}

function fitHeight() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}
