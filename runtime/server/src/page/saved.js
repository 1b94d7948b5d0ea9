// Keeps chats and settings in the browser. Each chat has a key of its own, so tabs do not overwrite each other's.

/**
 * @typedef {{role: "user" | "assistant", content: string, images?: string[], reasoning?: string,
 *   note?: string}} Message
 * @typedef {{id: string, changed: number, messages: Message[], draft: string, attached?: string[], model?: string}} Chat
 */

const PREFIX = "powerinfer.";
const CHAT = "chat.";

/**
 * @param {string} name
 * @returns {unknown} Null if there is nothing that can be read.
 */
export function read(name) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name) ?? "null");
  } catch {
    return null;
  }
}

/**
 * @param {string} name
 * @param {unknown} value Null removes it.
 * @returns {boolean} Whether the browser took it.
 */
export function write(name, value) {
  try {
    if (value === null) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** @returns {Chat} */
export function newChat() {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), changed: Date.now(), messages: [], draft: "" };
}

/** @param {string} id */
export function chat(id) {
  const found = /** @type {Chat | null} */ (read(CHAT + id));
  return Array.isArray(found?.messages) ? found : null;
}

/** The latest first. */
export function chats() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX + CHAT));
    return names
      .flatMap((name) => chat(name.slice((PREFIX + CHAT).length)) ?? [])
      .sort((a, b) => b.changed - a.changed);
  } catch {
    return [];
  }
}

/** @param {Chat} chat */
export function save(chat) {
  return write(CHAT + chat.id, chat.messages.length > 0 || chat.draft || chat.attached?.length ? chat : null);
}

/** @param {string} id */
export function remove(id) {
  write(CHAT + id, null);
}
