// The list from which a model is chosen.

import { element } from "./dom.js";
import { Setting } from "./storage.js";

const select = document.getElementById("model");
const lastChosen = new Setting("model");
let models = [];

const takesPictures = (model) => model.input_modalities.includes("image");
const withoutOwner = (id) => id.split("/").pop();

// A phone has little room, so the owner is shown only where it tells two models apart.
function label(id) {
  const namesakes = models.filter((model) => withoutOwner(model.id) === withoutOwner(id));
  return namesakes.length > 1 ? id : withoutOwner(id);
}

export function listen(onChange) {
  select.addEventListener("change", () => {
    lastChosen.set(select.value);
    onChange();
  });
}

export function offer(chatModels) {
  const wanted = select.value || lastChosen.value;
  models = chatModels;
  select.replaceChildren(...models.map(({ id }) => element("option", { value: id, title: id }, [label(id)])));
  select.hidden = !models.length;
  if (!models.length) throw new Error("This server has no model that can chat.");
  if (models.some(({ id }) => id === wanted)) select.value = wanted;
}

export function chosen() {
  return select.value;
}

export function chosenTakesPictures() {
  return takesPictures(models[select.selectedIndex]);
}

export function withVision() {
  return models.filter(takesPictures).map(({ id }) => label(id));
}
