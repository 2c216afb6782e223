// What the browser remembers: settings for good, and the chat for as long as its tab is open.

// Characters. Session storage takes about five million, and the chat's text needs room to grow.
const MAX_PICTURES_IN_SESSION = 2_000_000;

function read(area, name) {
  try {
    return JSON.parse(window[area].getItem(`axllm.${name}`));
  } catch {
    return null; // storage may be forbidden
  }
}

function write(area, name, value) {
  window[area].setItem(`axllm.${name}`, JSON.stringify(value));
}

export class Setting {
  constructor(name) {
    this.name = name;
    this.value = read("localStorage", name) ?? "";
  }

  set(value) {
    this.value = value;
    try {
      write("localStorage", this.name, value);
    } catch {
      // It lasts until the page is reloaded.
    }
  }
}

// Text is saved at every token and key press. So it only names its pictures, which are saved when they change.
let savedNames = new Map(); // by the picture's data URL

// `turns` is the chat, `cleared` the one before New chat, and `draft` the message that is being written.
export function loadChat() {
  const pictures = read("sessionStorage", "pictures") ?? history.state?.pictures ?? {};
  let lostPictures = false;
  const withPictures = (holder) => {
    const urls = holder.pictures.map((name) => (name.startsWith("data:") ? name : pictures[name]));
    lostPictures ||= urls.includes(undefined);
    return { ...holder, pictures: urls.filter(Boolean) };
  };
  const turns = (read("sessionStorage", "turns") ?? []).map(withPictures);
  const cleared = (read("sessionStorage", "cleared") ?? []).map(withPictures);
  const draft = withPictures(read("sessionStorage", "draft") ?? { text: "", pictures: [] });
  savedNames = new Map(Object.entries(pictures).map(([name, url]) => [url, name]));
  return { turns, cleared, draft, lostPictures };
}

// Throws if the browser has no room, or forbids storage.
export function saveChat({ turns, cleared, draft }) {
  const urls = [...turns, ...cleared, draft].flatMap(({ pictures }) => pictures);
  const names = new Map(urls.map((url) => [url, savedNames.get(url) ?? Math.random().toString(36)]));
  const picturesChanged = names.size !== savedNames.size || urls.some((url) => !savedNames.has(url));
  savedNames = names;

  const withNames = (holder) => ({ ...holder, pictures: holder.pictures.map((url) => names.get(url)) });
  try {
    write("sessionStorage", "turns", turns.map(withNames));
    write("sessionStorage", "cleared", cleared.map(withNames));
    write("sessionStorage", "draft", withNames(draft));
  } finally {
    if (picturesChanged) savePictures(names);
  }
}

// The tab's history entry has far more room than session storage. Unlike a database, it leaves with the tab.
function savePictures(names) {
  const pictures = Object.fromEntries([...names].map(([url, name]) => [name, url]));
  const fit = JSON.stringify(pictures).length <= MAX_PICTURES_IN_SESSION;
  history.replaceState(fit ? null : { pictures }, "");
  write("sessionStorage", "pictures", fit ? pictures : null);
}
