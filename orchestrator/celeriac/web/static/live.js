// Keeps the page up to date in place. All markup comes from the server's templates, which escape every text.

const live = document.getElementById("live");
const offline = document.getElementById("offline");
const EVERY = 700, LATE = 4000, GIVE_UP = 15000, SETTLE = 700;
const THE_READERS = new Set(["open", "checked", "style"]);

let pointer = null, unsteadyUntil = 0, asked = 0, shown = 0, updated = new Date();
addEventListener("pointermove", (event) => (pointer = event.pointerType === "mouse" ? event : null));

const underPointer = () => pointer && document.elementFromPoint(pointer.clientX, pointer.clientY);
const named = (selector, field) => [...live.querySelectorAll(selector)].map((one) => one.dataset[field]).join(" ");

// A button has only just come under the pointer, so a click was meant for something else.
export const isUnsteady = () => performance.now() < unsteadyUntil;

export function request(options = {}) {
  const headers = { "X-Live": "1", ...options.headers };
  const address = location.origin + location.pathname + location.search;
  return fetch(address, { ...options, headers, signal: AbortSignal.timeout(GIVE_UP) });
}

function mayChange(name, element) {
  if (name === "checked" && element.disabled) return true;
  return !(THE_READERS.has(name) || (name === "value" && element.matches("input[type=text], input:not([type]), textarea")));
}

function morph(fresh) {
  const root = document.documentElement, pointedAt = underPointer()?.closest("button");
  const atEnd = root.scrollHeight - innerHeight - scrollY < 60 && live.querySelector(".streaming");
  for (const card of live.querySelectorAll(".pending")) card.style.minHeight = `${card.offsetHeight}px`;
  Idiomorph.morph(live, [...fresh.childNodes], { morphStyle: "innerHTML", callbacks: { beforeAttributeUpdated: mayChange } });
  if (atEnd && !live.querySelector(".pending")) scrollTo({ top: root.scrollHeight, behavior: "instant" });
  const nowAt = underPointer()?.closest("button");
  if (nowAt && nowAt !== pointedAt) unsteadyUntil = performance.now() + SETTLE;
}

function warn(why) {
  offline.textContent = `Not live. This is how it stood at ${updated.toLocaleTimeString()}. ${why}`;
  offline.hidden = false;
}

export async function refresh() {
  const serial = ++asked, late = setTimeout(warn, LATE, "Flower is slow to answer.");
  const headers = { "X-Cards": named("[data-card]", "card"), "X-Open": named("[data-call][open]", "call") };
  try {
    const response = await request({ headers });
    const text = await response.text();
    if (serial < shown) return;
    const fresh = response.ok && new DOMParser().parseFromString(text, "text/html").getElementById("live");
    const isPlain = response.headers.get("Content-Type")?.startsWith("text/plain");
    if (!fresh) return warn(isPlain ? text : "Reload the page.");
    shown = serial;
    morph(fresh);
    [updated, offline.hidden] = [new Date(), true];
  } catch {
    if (serial > shown) warn("Flower cannot be reached.");
  } finally {
    clearTimeout(late);
  }
}

async function keepFresh() {
  const began = performance.now();
  // One request that hangs must not hold up the next for long.
  if (!document.hidden) await Promise.race([refresh(), new Promise((done) => setTimeout(done, LATE))]);
  // A page that is dear to make is asked for less often.
  setTimeout(keepFresh, Math.min(Math.max(EVERY, 4 * (performance.now() - began)), LATE));
}

// On a long page, a call's data comes only once its row is open.
live.addEventListener("toggle", (event) => event.target.matches("[data-call][open]") && refresh(), true);
setTimeout(keepFresh, EVERY);
