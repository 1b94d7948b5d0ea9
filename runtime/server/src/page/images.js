// Keeps the chats' images in the browser's database, since a single photograph would fill its local storage.
// Each is a data URL of the file as it came, under a key that begins with its chat's id.

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** In base64, it then leaves a request some room. */
const MOST_MIB = 20;
const STORE = "images";

/**
 * Those that the database did not take.
 * @type {Map<string, string>}
 */
const unsaved = new Map();
/** @type {Promise<IDBDatabase> | undefined} */
let database;

/**
 * @template Result
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest<Result>} act
 * @returns {Promise<Result>}
 */
async function transact(mode, act) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("powerinfer");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/**
 * @param {string} chat Its id.
 * @param {File} file
 * @param {(problem: Error) => unknown} warn
 * @returns {Promise<string>} The image's key.
 */
export async function add(chat, file, warn) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF file. Convert it.`);
  if (file.size > MOST_MIB * 2 ** 20) throw new Error(`${file.name} has over ${MOST_MIB} MiB. Scale it down.`);
  /** @type {string} */
  const data = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
  const key = `${chat}/${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
  await transact("readwrite", (store) => store.put(data, key)).catch(() => {
    unsaved.set(key, data);
    warn(new Error("The browser has no room to keep this image, so a reload would lose it. Delete some old chats."));
  });
  return key;
}

/**
 * @param {string} key
 * @returns {Promise<string>}
 */
export async function url(key) {
  const data = unsaved.get(key) ?? (await transact("readonly", (store) => store.get(key)).catch(() => null));
  if (data) return data;
  throw new Error("The browser has lost an image of this chat. Edit its message to remove it, or start a new chat.");
}

/** @param {string | IDBKeyRange} keys */
export async function remove(keys) {
  // Without a database, there is nothing to remove.
  await transact("readwrite", (store) => store.delete(keys)).catch(() => null);
}

/** @param {string} chat Its id. */
export function removeAll(chat) {
  return remove(IDBKeyRange.bound(`${chat}/`, `${chat}/\uffff`));
}
