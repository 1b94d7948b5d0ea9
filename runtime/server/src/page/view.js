// Draws messages. What a person or a model writes goes into text nodes, or through the server's sanitiser.

import * as images from "./images.js";
import * as server from "./server.js";

/** @typedef {import("./saved.js").Message} Message */

/**
 * @template {Element} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function byId(id, kind) {
  const element = document.getElementById(id);
  if (element instanceof kind) return element;
  throw new Error(`the page lacks #${id}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Element} parent
 * @param {Tag} tag
 */
export function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

/**
 * The second click of a double click does nothing, since another button may lie under it by then.
 * @param {Element} parent
 * @param {string} label
 * @param {(button: HTMLButtonElement) => unknown} act
 */
export function addButton(parent, label, act, className = "") {
  const button = add(parent, "button", className, label);
  button.type = "button";
  button.onclick = (event) => void (event.detail > 1 || act(button));
  return button;
}

/**
 * @param {Element} parent
 * @param {string} label
 * @param {() => string} text
 */
function addCopy(parent, label, text) {
  addButton(parent, label, async (button) => {
    // A page that comes over plain HTTP from another machine has no clipboard to write to.
    const copied = navigator.clipboard?.writeText(text()) ?? Promise.reject();
    const isCopied = await copied.then(() => true).catch(() => copyBySelecting(text()));
    button.textContent = isCopied ? "Copied" : "Cannot copy";
    setTimeout(() => button.replaceChildren(label), 1500);
  });
}

/** @param {string} text */
function copyBySelecting(text) {
  const box = add(document.body, "textarea", "", text);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  return isCopied;
}

/**
 * Runs a change, and stays at the end of the chat if the reader was there.
 * @param {() => void} change
 */
function following(change) {
  const scroller = byId("scroller", HTMLElement);
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/**
 * @param {Element} strip
 * @param {string[]} keys
 * @param {(left: string[], removed: string) => unknown} [onRemove] Gives each a button that removes it.
 */
export function showImages(strip, keys, onRemove) {
  strip.replaceChildren();
  for (const key of keys) {
    const frame = add(strip, "span");
    const image = add(frame, "img");
    image.alt = "Image";
    images.url(key).then(
      (url) => image.setAttribute("src", url),
      () => image.setAttribute("alt", "Lost image"),
    );
    if (!onRemove) continue;
    const left = keys.filter((other) => other !== key);
    const remove = () => {
      showImages(strip, left, onRemove);
      onRemove(left, key);
    };
    addButton(frame, "×", remove).ariaLabel = "Remove image";
  }
}

/**
 * @param {Element} parent
 * @param {Message} message
 * @param {(text: string, images: string[]) => unknown} resend
 */
export function addQuestion(parent, message, resend) {
  const article = add(parent, "article", "question");
  const show = () => {
    article.replaceChildren();
    showImages(add(article, "div", "images"), message.images ?? []);
    add(article, "div", "user", message.content);
    const tools = add(article, "div", "tools");
    addCopy(tools, "Copy", () => message.content);
    addButton(tools, "Edit", edit, "needs-rest");
  };
  const edit = () => {
    article.replaceChildren();
    let kept = message.images ?? [];
    showImages(add(article, "div", "images"), kept, (left) => {
      kept = left;
    });
    const box = add(article, "textarea", "", message.content);
    box.ariaLabel = "Edited message";
    box.rows = Math.min(12, message.content.split("\n").length + 1);
    box.focus();
    const tools = add(article, "div", "tools");
    add(tools, "span", "", "This replaces all that follows.");
    addButton(tools, "Cancel", show);
    addButton(tools, "Save and send", () => (box.value.trim() || kept.length) && resend(box.value, kept), "needs-rest");
  };
  show();
}

export class Answer {
  /**
   * @param {Element} parent
   * @param {Message} message
   * @param {(() => unknown) | null} retry
   */
  constructor(parent, message, retry) {
    const article = add(parent, "article", "answer");
    this.message = message;
    this.thought = add(article, "details");
    add(this.thought, "summary", "", "Reasoning");
    this.reasoning = add(this.thought, "div", "reasoning");
    this.content = add(article, "div", "content plain");
    const tools = add(article, "div", "tools");
    addCopy(tools, "Copy", () => message.content);
    if (retry) addButton(tools, "Retry", retry, "needs-rest");
    this.note = add(tools, "span", "speed");
    this.rendered = "";
    this.isRendering = false;
    this.update();
  }

  update() {
    const { content, reasoning = "", note = "" } = this.message;
    following(() => {
      // It is open for as long as there is nothing else to read.
      if (!this.content.hasChildNodes()) this.thought.open = !content;
      this.thought.hidden = !reasoning;
      if (this.reasoning.textContent !== reasoning) this.reasoning.textContent = reasoning;
      if (this.content.classList.contains("plain")) this.content.textContent = content;
      this.note.textContent = note;
    });
    if (!this.isRendering) this.render();
  }

  /** Without the server, the reply stays as it was written. */
  async render() {
    this.isRendering = true;
    while (this.rendered !== this.message.content) {
      const text = this.message.content;
      const html = await server.html(text).catch(() => null);
      following(() => (html === null ? this.showPlain() : this.showMarkup(html)));
      this.rendered = text;
      // The pause grows with the text, so the work for each second does not.
      await new Promise((resume) => setTimeout(resume, 60 + text.length / 100));
    }
    this.isRendering = false;
  }

  showPlain() {
    this.content.classList.add("plain");
    this.content.textContent = this.message.content;
  }

  /** @param {string} html */
  showMarkup(html) {
    this.content.classList.remove("plain");
    this.content.innerHTML = html;
    for (const code of this.content.querySelectorAll("pre")) {
      const frame = add(this.content, "div", "code");
      code.replaceWith(frame);
      addCopy(frame, "Copy code", () => code.textContent ?? "");
      frame.append(code);
    }
  }
}
