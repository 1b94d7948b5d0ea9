// Runs the chat page. The messages on screen are always those that the next request sends.

import * as images from "./images.js";
import * as saved from "./saved.js";
import * as server from "./server.js";
import * as settings from "./settings.js";
import { Answer, add, addButton, addQuestion, byId, showImages } from "./view.js";

const box = byId("prompt", HTMLTextAreaElement);
const list = byId("messages", HTMLElement);
const side = byId("side", HTMLElement);
const menu = byId("menu", HTMLButtonElement);
const composer = byId("composer", HTMLFormElement);
const stop = byId("stop", HTMLButtonElement);
const login = byId("login", HTMLFormElement);
const key = byId("key", HTMLInputElement);
const files = byId("files", HTMLInputElement);

let chat = saved.chat(location.hash.slice(1) || String(saved.read("open"))) ?? saved.newChat();
/**
 * The reply under way, and what ends it at once.
 * @type {{messages: saved.Message[], end: (problem?: unknown) => void} | null}
 */
let running = null;
/**
 * The images that go with what is in the box.
 * @type {string[]}
 */
let attached = [];

/** @param {unknown} problem Null clears it. */
function report(problem) {
  const error = byId("error", HTMLElement);
  error.hidden = problem === null;
  error.textContent = problem instanceof Error ? problem.message : "";
  login.hidden = !(problem instanceof server.KeyError);
}

function connect() {
  return settings.refresh().then(() => report(null), report);
}

function save() {
  if (saved.save(chat)) return;
  report(new Error("The browser has no room to keep this chat, so a reload would lose it. Delete some old chats."));
}

function saveDraft() {
  if (running) return;
  chat.draft = box.value;
  chat.attached = attached;
  save();
}

/** @param {string[]} keys */
function setAttached(keys) {
  attached = keys;
  showImages(byId("attached", HTMLElement), keys, (left, removed) => {
    attached = left;
    saveDraft();
    if (!chat.messages.some((message) => message.images?.includes(removed))) images.remove(removed);
  });
}

/** @param {File[]} chosen */
async function attach(chosen) {
  if (!settings.canSee()) return report(new Error("This model reads no images. Choose one that does."));
  report(null);
  const { id } = chat;
  for (const file of chosen) {
    const key = await images.add(id, file, report).catch(report);
    if (!key) continue;
    if (chat.id !== id) return images.remove(key);
    setAttached([...attached, key]);
    saveDraft();
  }
}

function showChats() {
  const chats = byId("chats", HTMLElement);
  chats.replaceChildren();
  for (const other of saved.chats()) {
    const title = (other.messages[0]?.content ?? other.draft).slice(0, 80) || "Image";
    const item = add(chats, "li");
    item.ariaCurrent = other.id === chat.id ? "true" : null;
    addButton(item, title, () => open(other.id), "title");
    const remove = () => {
      if (!confirm(`Delete the chat "${title}"?`)) return;
      if (other.id === chat.id) open(null);
      saved.remove(other.id);
      images.removeAll(other.id);
      showChats();
    };
    addButton(item, "×", remove).ariaLabel = "Delete chat";
  }
}

/** Returns the last answer's view. */
function show() {
  const messages = running?.messages ?? chat.messages;
  list.replaceChildren();
  const answers = messages.map((message, index) => {
    if (message.role === "user") return addQuestion(list, message, (text, shown) => ask(index, text, shown));
    const retry = () => ask(index - 1, messages[index - 1].content, messages[index - 1].images ?? []);
    return new Answer(list, message, index === messages.length - 1 ? retry : null);
  });
  showState();
  byId("scroller", HTMLElement).scrollTop = Number.MAX_SAFE_INTEGER;
  return answers.at(-1);
}

function showState() {
  stop.disabled = !running;
  for (const button of document.querySelectorAll("#send, .needs-rest")) button.toggleAttribute("disabled", !!running);
  showChats();
}

/** @param {boolean} isOpen */
function showMenu(isOpen) {
  menu.ariaExpanded = String(side.classList.toggle("open", isOpen));
}

/** @param {string | null} id Null starts a new chat. */
function open(id) {
  running?.end();
  chat = (id && saved.chat(id)) || (id === chat.id ? chat : saved.newChat());
  saved.write("open", chat.id);
  history.replaceState(null, "", `#${chat.id}`);
  box.value = chat.draft;
  setAttached(chat.attached ?? []);
  if (chat.model) settings.choose(chat.model);
  showMenu(false);
  show();
}

/**
 * Sends a question after the first `kept` messages. The chat changes only with the answer's first word. Until then a
 * failure, a stop or a reload leaves it as it was, and the question goes back into the box.
 * @param {number} kept
 * @param {string} question
 * @param {string[]} shown Its images.
 */
async function ask(kept, question, shown) {
  if (running) return;
  /** @type {saved.Message} */
  const answer = { role: "assistant", content: "", note: "Waiting for the model…" };
  /** @type {saved.Message[]} */
  const asked = [...chat.messages.slice(0, kept), { role: "user", content: question, images: shown }];
  const isNew = chat.messages[kept]?.content !== question || String(chat.messages[kept].images ?? []) !== String(shown);
  const controller = new AbortController();
  const messages = [...asked, answer];
  /** @param {unknown} [problem] */
  const end = (problem) => {
    if (controller.signal.aborted) return;
    controller.abort();
    running = null;
    // A reply that used all its tokens to think has nothing else to show.
    const isKept = answer.content || (answer.reasoning && answer.note && !problem);
    if (isKept) {
      chat.model = settings.chosen();
      answer.note ||= "Stopped";
      chat.messages = messages;
      chat.changed = Date.now();
      view?.update();
    } else if (isNew) {
      box.value = [question, box.value].filter((text) => text).join("\n\n");
      setAttached([...new Set([...shown, ...attached])]);
    }
    if (problem) report(problem);
    saveDraft();
    if (isKept) showState();
    else show();
  };
  running = { messages, end };
  report(null);
  const view = show();
  try {
    await receive(await settings.request(asked), answer, controller.signal, () => view?.update());
    end(answer.content || answer.reasoning ? null : new Error("The model said nothing. Try again."));
  } catch (problem) {
    end(problem);
  }
}

/**
 * @param {{model: string}} request
 * @param {saved.Message} answer
 * @param {AbortSignal} signal
 * @param {() => void} onChange
 */
async function receive(request, answer, signal, onChange) {
  let firstAt = 0;
  let isCut = false;
  for await (const { choices, usage } of server.reply(request, signal)) {
    if (signal.aborted) return;
    const { content = "", reasoning_content: reasoning = "" } = choices[0]?.delta ?? {};
    isCut ||= choices[0]?.finish_reason === "length";
    if (content || reasoning) {
      firstAt ||= performance.now();
      answer.note = "";
      answer.content += content;
      if (reasoning) answer.reasoning = (answer.reasoning ?? "") + reasoning;
    }
    if (usage) {
      const speed = (1000 * (usage.completion_tokens - 1)) / Math.max(1, performance.now() - firstAt);
      const cut = isCut ? " · cut short, at the longest reply or the end of the context" : "";
      answer.note = `${request.model} · ${usage.completion_tokens} tokens · ${speed.toFixed(1)} tokens/s${cut}`;
    }
    onChange();
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = box.value;
  const shown = attached;
  if (running || (!question.trim() && shown.length === 0)) return;
  box.value = "";
  setAttached([]);
  ask(chat.messages.length, question, shown);
});
// The question may be back in the box before a double click's second click.
byId("send", HTMLButtonElement).addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
box.addEventListener("keydown", (event) => {
  // A phone's keyboard has no other way to begin a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(hover: none)").matches) return;
  event.preventDefault();
  composer.requestSubmit();
});
box.oninput = saveDraft;
byId("attach", HTMLButtonElement).onclick = () => files.click();
files.onchange = () => {
  attach([...(files.files ?? [])]);
  files.value = "";
};
box.addEventListener("paste", ({ clipboardData }) => {
  // Office programs put a picture of the text beside the text.
  const isText = clipboardData?.types.includes("text/plain") && clipboardData.types.includes("text/html");
  if (clipboardData?.files.length && !isText) attach([...clipboardData.files]);
});
// The browser would otherwise leave the page for the file.
addEventListener("dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
login.addEventListener("submit", (event) => {
  event.preventDefault();
  server.setKey(key.value);
  key.value = "";
  connect().then(() => running || show());
});
stop.onclick = () => running?.end();
menu.onclick = () => showMenu(!side.classList.contains("open"));
byId("clear", HTMLButtonElement).onclick = () => {
  open(null);
  report(null);
  box.focus();
};
addEventListener("pagehide", () => running?.end());
// Another tab has changed a chat, perhaps this one.
addEventListener("storage", () => {
  const newer = saved.chat(chat.id);
  if (running || !newer || newer.changed === chat.changed) return showChats();
  chat = { ...newer, draft: box.value, attached };
  show();
});

settings.start(connect);
open(chat.id);
connect();
box.focus();
