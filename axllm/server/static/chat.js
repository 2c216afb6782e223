// The page's state: the key, the models, the chat so far, and the reply that is running.

import { convertPicture, listModels, streamChat, transcribe } from "./api.js";
import * as composer from "./composer.js";
import * as microphone from "./microphone.js";
import * as models from "./models.js";
import { loadChat, saveChat, Setting } from "./storage.js";
import { addEvent, isUnanswered, newTurn, questionMessage, replyMessage, TurnView } from "./turn.js";

const NEAR_THE_END = 60; // pixels; a reader who has scrolled up further is left there
const PICTURE_LENGTH = 1000; // a picture takes about as much of the context as so many characters

const byId = (id) => document.getElementById(id);
const key = new Setting("key");
const saved = loadChat();
let { turns, cleared } = saved; // `cleared` is the chat that New chat put away
let running = null; // the AbortController of the reply that is running

function showProblem(text) {
  byId("problem").textContent = text;
}

function showError(error) {
  if (error.status !== 401) return showProblem(error.message);
  showProblem("This server needs its API key. Choose Key to enter it.");
  askForKey(key.value ? "The server did not accept this key." : "", "");
}

function askForKey(problem, filledIn) {
  byId("key-problem").textContent = problem;
  if (byId("key-dialog").open) return;
  byId("key").value = filledIn;
  byId("key-dialog").showModal();
  byId("key").select();
}

function save() {
  try {
    saveChat({ turns, cleared, draft: composer.draft() });
  } catch {
    showProblem("The browser cannot store all of this chat, so a reload would lose some of it.");
  }
}

async function loadModels() {
  const served = await listModels(key.value);
  microphone.offer(served.some(({ type }) => type === "speech"));
  models.offer(served.filter(({ type }) => type === "chat"));
  composer.allowPictures(models.chosenTakesPictures());
}

// Why the chosen model cannot go on with this chat, if it cannot.
function pictureProblem() {
  if (models.chosenTakesPictures()) return "";
  const inChat = turns.some(({ pictures }) => pictures.length);
  if (!inChat && !composer.draft().pictures.length) return "";
  const cause = `${models.chosen()} does not take pictures, and this ${inChat ? "chat" : "message"} has one.`;
  const cure = inChat ? "Start a new chat" : "Remove it";
  const [other] = models.withVision();
  return `${cause} ${cure}${other ? `, or choose ${other}` : ""}.`;
}

// The server's first sentence is the cause. Its advice is for programs, and it cannot tell what the user just wrote.
function tooLong(error, turn, earlier) {
  const [cause] = error.message.match(/.*?\.(?= |$)|.*/);
  const length = ({ question, answer, pictures }) => question.length + answer.length + pictures.length * PICTURE_LENGTH;
  if (length(turn) < earlier.reduce((sum, past) => sum + length(past), 0)) {
    return new Error(`This chat is full. ${cause} Choose New chat, and send your message there.`);
  }
  const cure = turn.pictures.length ? "Send fewer pictures or less text" : "Shorten it";
  return new Error(`This message is too long. ${cause} ${cure}${earlier.length ? ", or try it in a new chat" : ""}.`);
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

function showChat() {
  byId("turns").replaceChildren();
  for (const turn of turns) showTurn(turn, false);
  byId("undo").hidden = !cleared.length;
  composer.focus();
}

async function send() {
  if (running) return;
  running = new AbortController();
  composer.showRunning(true);
  showProblem("");
  try {
    await checkModel();
    if (!composer.isEmpty()) await ask(composer.take(), running.signal);
  } catch (error) {
    if (!running.signal.aborted) followingTheEnd(() => showError(error));
  } finally {
    running = null;
    composer.showRunning(false);
  }
}

// The server may have been started again with other models, and one with a single model answers to any name.
async function checkModel() {
  const wanted = models.chosen();
  await loadModels();
  if (wanted && wanted !== models.chosen()) {
    throw new Error(`The server no longer has ${wanted}. Send again to ask ${models.chosen()}.`);
  }
  const problem = pictureProblem();
  if (problem) throw new Error(problem);
}

// Moves a chat's last question back into the box if nothing of its reply has come.
function takeBackUnanswered(chat) {
  if (!chat.length || !isUnanswered(chat.at(-1))) return false;
  const { question, pictures } = chat.pop();
  composer.giveBack({ text: question, pictures });
  return true;
}

async function ask(draft, signal) {
  const turn = newTurn(draft.text, draft.pictures, models.chosen());
  const chat = turns; // New chat may put it away meanwhile
  const earlier = [...chat];
  const messages = [...earlier.flatMap((past) => [questionMessage(past), replyMessage(past)]), questionMessage(turn)];
  chat.push(turn);
  save();
  const view = showTurn(turn, true);
  let frame = null;
  const drawSoon = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      followingTheEnd(() => view.draw(true));
    });
  };
  try {
    for await (const event of streamChat(key.value, turn.model, messages, signal)) {
      addEvent(turn, event);
      save();
      drawSoon();
    }
  } catch (error) {
    turn.ending = signal.aborted ? "stopped" : "failed";
    if (takeBackUnanswered(chat)) view.root.remove();
    throw error.code === "context_length_exceeded" || error.status === 413 ? tooLong(error, turn, earlier) : error;
  } finally {
    cancelAnimationFrame(frame);
    followingTheEnd(() => view.draw(false));
    if (turns.length) cleared = [];
    byId("undo").hidden = !cleared.length;
    save();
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
  onChange: save,
  onProblem: showProblem,
  convert: (file) => convertPicture(key.value, file),
});
microphone.listen({ onRecording: dictate, onError: showError });

models.listen(() => {
  composer.allowPictures(models.chosenTakesPictures());
  showProblem(pictureProblem());
});

function swapChats() {
  running?.abort();
  [turns, cleared] = [cleared, turns];
  showProblem("");
  showChat();
  save();
}

byId("new-chat").addEventListener("click", () => {
  if (!turns.length) return composer.focus(); // a second tap must not cost the way back
  cleared = [];
  swapChats();
});
byId("undo").addEventListener("click", swapChats);

byId("open-key").addEventListener("click", () => askForKey("", key.value));
byId("cancel-key").addEventListener("click", () => byId("key-dialog").close());
byId("key-form").addEventListener("submit", () => {
  key.set(byId("key").value.trim());
  showProblem("");
  loadModels().catch(showError);
});

composer.giveBack(saved.draft);
takeBackUnanswered(turns);
showChat(); // its focus, unlike autofocus, is not lost if the key's dialog opens before the first drawing
if (saved.lostPictures) showProblem("The browser did not keep this chat's pictures. Attach again those that you need.");
loadModels().catch(showError);
