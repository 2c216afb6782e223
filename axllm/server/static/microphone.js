// The button that records what the user says. One press starts a recording, and the next ends it.

const LONGEST = 5 * 60 * 1000; // milliseconds, so that a forgotten microphone does not listen for ever

const button = document.getElementById("microphone");
let recorder = null;

// Browsers have a microphone only over HTTPS and on localhost.
export function offer(hasSpeechModel) {
  button.hidden = !(hasSpeechModel && navigator.mediaDevices && window.MediaRecorder);
}

export function listen({ onRecording, onError }) {
  button.addEventListener("click", async () => {
    if (recorder) return recorder.stop();
    if (button.getAttribute("aria-busy") === "true") return;
    try {
      await onRecording(await record());
    } catch (error) {
      onError(error);
    } finally {
      show("idle");
    }
  });
}

async function record() {
  show("busy"); // while the browser asks for permission
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The browser gave no microphone: ${error.message}.`);
  });
  const timer = setTimeout(() => recorder.stop(), LONGEST);
  try {
    recorder = new MediaRecorder(stream);
    recorder.start();
    show("recording");
    return await new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  } finally {
    clearTimeout(timer);
    for (const track of stream.getTracks()) track.stop();
    recorder = null;
    show("busy");
  }
}

function show(state) {
  button.setAttribute("aria-pressed", state === "recording");
  button.setAttribute("aria-busy", state === "busy");
  button.title = state === "recording" ? "End the recording" : "Dictate";
}
