// The page's state: the key, the models, the chat so far, and the reply that is running.

import { convertPicture, listModels, streamChat, transcribe } from "./api.js";
import * as composer from "./composer.js";
import { element } from "./dom.js";
import * as microphone from "./microphone.js";
import { Remembered } from "./storage.js";
import { addEvent, newTurn, questionMessage, replyMessage, TurnView } from "./turn.js";

const NEAR_THE_END = 60; // pixels; a reader who has scrolled up further is left there

const byId = (id) => document.getElementById(id);
const key = new Remembered("localStorage", "key", "");
const lastModel = new Remembered("localStorage", "model", "");
const turns = new Remembered("sessionStorage", "turns", []);
let models = [];
let running = null; // the AbortController of the reply that is running

function showProblem(text) {
  byId("problem").textContent = text;
}

function showError(error) {
  const advice = error.code === "context_length_exceeded" ? " Shorten the message, or start a new chat." : "";
  if (error.status !== 401) return showProblem(error.message + advice);
  showProblem("This server needs its API key. Choose Key to enter it.");
  askForKey(key.value ? "The server did not accept this key." : "");
}

function askForKey(problem) {
  byId("key-problem").textContent = problem;
  byId("key").value = key.value;
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

async function loadModels() {
  const served = await listModels(key.value);
  models = served.filter(({ type }) => type === "chat");
  microphone.offer(served.some(({ type }) => type === "speech"));
  const select = byId("model");
  select.replaceChildren(...models.map(({ id }) => element("option", { value: id }, [id])));
  select.hidden = !models.length;
  if (!models.length) throw new Error("This server has no model that can chat.");
  if (models.some(({ id }) => id === lastModel.value)) select.value = lastModel.value;
  offerPictures();
}

function offerPictures() {
  composer.allowPictures(models[byId("model").selectedIndex].input_modalities.includes("image"));
}

function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function followingTheEnd(change) {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END) scrollToEnd();
}

function showTurn(turn, isRunning) {
  const view = new TurnView(turn);
  view.draw(isRunning);
  byId("turns").append(view.root);
  scrollToEnd();
  for (const picture of view.root.querySelectorAll("img")) picture.addEventListener("load", scrollToEnd);
  return view;
}

async function send() {
  if (running) return;
  running = new AbortController();
  composer.showRunning(true);
  showProblem("");
  try {
    if (!models.length) await loadModels();
    await ask(composer.take(), running.signal);
  } catch (error) {
    if (!running.signal.aborted) followingTheEnd(() => showError(error));
  } finally {
    running = null;
    composer.showRunning(false);
  }
}

async function ask(draft, signal) {
  const turn = newTurn(draft.text, draft.pictures, byId("model").value);
  const earlier = turns.value.flatMap((past) => [questionMessage(past), replyMessage(past)]);
  const view = showTurn(turn, true);
  let frame = null;
  const drawSoon = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      followingTheEnd(() => view.draw(true));
    });
  };
  try {
    for await (const event of streamChat(key.value, turn.model, [...earlier, questionMessage(turn)], signal)) {
      addEvent(turn, event);
      drawSoon();
    }
  } catch (error) {
    turn.ending = signal.aborted ? "stopped" : "failed";
    if (view.root.isConnected && !turn.answer && !turn.reasoning) {
      view.root.remove();
      composer.giveBack(draft);
    }
    throw error;
  } finally {
    cancelAnimationFrame(frame);
    followingTheEnd(() => view.draw(false));
    // A turn that was given back, or cleared by a new chat, is no longer on the page.
    if (view.root.isConnected) turns.set([...turns.value, turn]);
  }
}

async function dictate(recording) {
  const text = recording.size ? await transcribe(key.value, recording) : "";
  showProblem(text ? "" : "No speech was heard.");
  composer.addText(text);
}

composer.listen({
  onSend: send,
  onStop: () => running?.abort(),
  onProblem: showProblem,
  convert: (file) => convertPicture(key.value, file),
});
microphone.listen({ onRecording: dictate, onError: showError });

byId("new-chat").addEventListener("click", () => {
  running?.abort();
  turns.set([]);
  byId("turns").replaceChildren();
  showProblem("");
  composer.focus();
});

byId("model").addEventListener("change", () => {
  lastModel.set(byId("model").value);
  offerPictures();
});

byId("open-key").addEventListener("click", () => askForKey(""));
byId("cancel-key").addEventListener("click", () => byId("key-dialog").close());
byId("key-form").addEventListener("submit", () => {
  key.set(byId("key").value.trim());
  showProblem("");
  loadModels().catch(showError);
});

for (const turn of turns.value) showTurn(turn, false);
composer.focus(); // autofocus would wait for the first drawing, and be lost if the key's dialog opens before that
loadModels().catch(showError);
