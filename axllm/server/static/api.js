// The server's OpenAI routes. Addresses are relative, so that the page also works under a proxy's prefix.

export class ApiError extends Error {
  constructor(message, { status = null, code = null } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export async function listModels(key) {
  return (await (await request("v1/models", key)).json()).data;
}

// With the server's first speech model.
export async function transcribe(key, recording) {
  const body = new FormData();
  body.append("file", recording);
  return (await (await request("v1/audio/transcriptions", key, { method: "POST", body })).json()).text;
}

// A picture that the server can read, as a small PNG.
export async function convertPicture(key, file) {
  return (await request("picture", key, { method: "POST", body: file })).blob();
}

// Yields the events of a streamed reply.
export async function* streamChat(key, model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length).trim();
    if (data === "[DONE]") return;
    const event = JSON.parse(data);
    if (event.error) throw new ApiError(event.error.message, { code: event.error.code });
    yield event;
  }
  throw new ApiError("The connection to the server was lost before the reply ended.");
}

async function request(path, key, options = {}) {
  const headers = typeof options.body === "string" ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, so a key goes as its UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The server cannot be reached. Check that axllm serve is running, then try again.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error may be HTML
  const { status } = response;
  throw new ApiError(error?.message ?? `The server answered with status ${status}.`, { status, code: error?.code });
}

// Ends when the connection does, for whatever reason.
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
