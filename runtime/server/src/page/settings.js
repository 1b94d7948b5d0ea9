// Holds what a request has beside the chat's messages: the model, thinking, the system prompt and the sampling.

import * as images from "./images.js";
import * as saved from "./saved.js";
import * as server from "./server.js";
import { byId } from "./view.js";

const model = byId("model", HTMLSelectElement);
const think = byId("think", HTMLInputElement);
const thinking = byId("thinking", HTMLElement);
const attach = byId("attach", HTMLButtonElement);
const dialog = byId("settings", HTMLDialogElement);
const form = byId("settings-form", HTMLFormElement);
const numbers = [...form.querySelectorAll("input")];
const system = byId("system", HTMLTextAreaElement);

let stated = /** @type {Record<string, string>} */ (saved.read("settings") ?? {});

/** @param {Record<string, string>} changes */
function change(changes) {
  stated = { ...stated, ...changes };
  saved.write("settings", stated);
  const shown = byId("system-shown", HTMLElement);
  shown.textContent = stated.system ?? "";
  shown.hidden = !stated.system?.trim();
}

/** Asks the server what it has, and what the chosen model can do. */
export async function refresh() {
  const names = await server.models();
  model.replaceChildren(...names.map((name) => new Option(name, name, false, name === stated.model)));
  if (names.length === 0) throw new Error("This server's models only embed or rank, so there is none to chat with.");
  const asked = model.value;
  const props = await server.props(asked);
  if (asked !== model.value) return;
  attach.hidden = !props.modalities.vision;
  thinking.hidden = props.thinking === null;
  think.checked = stated.think ? stated.think === "on" : props.thinking === true;
  const usual = props.default_generation_settings.params;
  for (const input of numbers) {
    input.placeholder = input.name === "seed" ? "random" : String(usual[input.name] ?? "");
  }
}

export function chosen() {
  return model.value;
}

export function canSee() {
  return !attach.hidden;
}

/** @param {string} name Passed over if the server has no such model. */
export function choose(name) {
  if (model.length === 0) change({ model: name });
  if (name === model.value || ![...model.options].some((option) => option.value === name)) return;
  model.value = name;
  model.dispatchEvent(new Event("change"));
}

/** @param {saved.Message} message */
async function turn({ role, content, images: keys = [], reasoning }) {
  const shown = (await Promise.all(keys.map(images.url))).map((url) => ({ type: "image_url", image_url: { url } }));
  const parts = [...shown, { type: "text", text: content }];
  return { role, content: shown.length > 0 ? parts : content, reasoning_content: reasoning };
}

/** @param {saved.Message[]} messages */
export async function request(messages) {
  if (!model.value) await refresh();
  const given = numbers.filter(({ name }) => stated[name]).map(({ name }) => [name, Number(stated[name])]);
  const turns = await Promise.all(messages.map(turn));
  return {
    model: model.value,
    messages: stated.system?.trim() ? [{ role: "system", content: stated.system }, ...turns] : turns,
    ...Object.fromEntries(given),
    ...(!thinking.hidden && { chat_template_kwargs: { enable_thinking: think.checked } }),
  };
}

/** @param {() => unknown} onModelChange */
export function start(onModelChange) {
  change({});
  model.onchange = () => {
    change({ model: model.value });
    onModelChange();
  };
  think.onchange = () => change({ think: think.checked ? "on" : "off" });
  byId("open-settings", HTMLButtonElement).onclick = () => {
    for (const field of [system, ...numbers]) field.value = stated[field.name] ?? "";
    dialog.showModal();
  };
  form.onsubmit = () => change(Object.fromEntries([system, ...numbers].map((field) => [field.name, field.value])));
}
