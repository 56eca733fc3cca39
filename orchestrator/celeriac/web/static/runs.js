// Keeps the parts marked data-live up to date, and sends forms without leaving the page.
// All markup comes from the server's templates, which escape every text.

const problem = document.getElementById("problem");
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));

function replace(part, fresh) {
  const typing = document.activeElement.matches("input") && part.contains(document.activeElement);
  const selection = getSelection();
  if (typing || (!selection.isCollapsed && part.contains(selection.anchorNode))) return;
  shown.set(part.id, fresh.innerHTML);
  for (const open of part.querySelectorAll("details[open]")) {
    fresh.ownerDocument.getElementById(open.id)?.setAttribute("open", "");
  }
  for (const input of part.querySelectorAll("input[id]")) {
    fresh.ownerDocument.getElementById(input.id)?.setAttribute("value", input.value);
  }
  part.replaceChildren(...fresh.childNodes);
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname + location.search);
  if (!response.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fresh of page.querySelectorAll("[data-live]")) {
    if (shown.get(fresh.id) !== fresh.innerHTML) replace(document.getElementById(fresh.id), fresh);
  }
}

async function keepFresh() {
  const began = performance.now();
  if (!document.hidden) await refresh().catch(() => {});
  // A page that is dear to make is asked for less often.
  setTimeout(keepFresh, Math.max(700, 5 * (performance.now() - began)));
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  const token = document.cookie.match(/\b_xsrf=([^;]*)/)?.[1] ?? "";
  const body = new URLSearchParams(new FormData(form, event.submitter));
  const request = { method: "POST", body, headers: { "X-XSRFToken": token } };
  const response = await fetch(location.origin + location.pathname, request).catch(() => null);
  problem.hidden = Boolean(response?.ok);
  if (response?.ok) {
    form.reset();
    document.activeElement.blur();
    return refresh();
  }
  const plain = response?.headers.get("Content-Type").startsWith("text/plain");
  problem.textContent = plain ? await response.text() : "That did not go through. Reload the page and try again.";
});

setTimeout(keepFresh, 700);
