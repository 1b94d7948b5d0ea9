// Talks to the server, and turns each way in which that can fail into words for a person.

/**
 * @typedef {{choices: {delta: {content?: string, reasoning_content?: string}, finish_reason?: string}[],
 *   usage?: {completion_tokens: number}, error?: {message: string}}} Chunk
 * @typedef {{thinking: boolean | null, modalities: {vision: boolean},
 *   default_generation_settings: {params: Record<string, number>}}} Props
 */

const UNREACHABLE = "The server does not answer. Check that it is still running, then try again.";

export class KeyError extends Error {}

/** It lasts as long as the tab does. */
let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {
  // The browser keeps nothing for this page, so the key is asked for after each reload.
}

/** @param {string} given */
export function setKey(given) {
  key = given.trim();
  try {
    sessionStorage.setItem("key", key);
  } catch {
    // As above.
  }
}

/**
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
async function call(path, body, signal) {
  // A header carries bytes, and the server compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.status === 401) {
    throw new KeyError(key ? "That API key is wrong. Enter it again." : "This server needs its API key.");
  }
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Error(answer?.error?.message ?? `The server, or a proxy before it, answered ${response.status}.`);
  }
  return response;
}

/**
 * Those that can chat.
 * @returns {Promise<string[]>}
 */
export async function models() {
  /** @type {{data: {id: string, task: string}[]}} */
  const list = await (await call("v1/models")).json();
  return list.data.filter((model) => model.task === "generate").map((model) => model.id);
}

/**
 * @param {string} model
 * @returns {Promise<Props>}
 */
export async function props(model) {
  return (await call(`props?model=${encodeURIComponent(model)}`)).json();
}

/**
 * The server has sanitised it.
 * @param {string} text
 * @returns {Promise<string>}
 */
export async function html(text) {
  return (await (await call("markdown", { text })).json()).html;
}

/**
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* reply(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const piece = await reader?.read().catch(() => null);
    if (!piece || piece.done) throw new Error(`The reply was cut off. ${UNREACHABLE}`);
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop() ?? "";
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      /** @type {Chunk} */
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
