// Sends forms without leaving the page, and each only once.

import { isUnsteady, refresh, request } from "./live.js";

const problem = document.getElementById("problem");
const sending = new WeakSet();
const attempts = new WeakMap(); // Until a form is changed or has gone through, the server sees it as one request.

function tell(text) {
  problem.textContent = text;
  problem.hidden = !text;
}

async function send(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const count = body.getAll("call").length;
  if (form.id === "selection" && !count) return tell("Select the calls to decide.");
  if (button.dataset.confirm && !confirm(button.dataset.confirm.replace("#", count))) return;
  if (attempts.get(form)?.body !== `${body}`) {
    attempts.set(form, { body: `${body}`, once: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  }
  body.set("once", attempts.get(form).once);
  const token = document.cookie.match(/\b_xsrf=([^;]*)/)?.[1] ?? "";
  const response = await request({ method: "POST", body, headers: { "X-XSRFToken": token } }).catch(() => null);
  if (response?.ok) {
    attempts.delete(form);
    form.reset();
  }
  const isPlain = response?.headers.get("Content-Type")?.startsWith("text/plain");
  const unknown = "There was no answer, so it may not have gone through. It is safe to try again.";
  tell(response?.ok ? "" : isPlain ? await response.text() : unknown);
  refresh(); // Not awaited: the form is locked until we return, and a slow page must not swallow the next click.
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  await send(form, event.submitter).finally(() => sending.delete(form));
});

document.addEventListener("click", (event) => {
  if (event.target === problem) tell("");
  if (event.target.id === "pick-all") {
    for (const box of document.querySelectorAll("input[form=selection]")) box.checked = event.target.checked;
  }
  if (!event.target.closest("form[method=post] button")) return;
  if (event.detail > 1) event.preventDefault();
  if (event.detail === 1 && isUnsteady()) {
    event.preventDefault();
    tell("The page moved just as you clicked, so nothing was done. Look again.");
  }
});

document.documentElement.dataset.ready = "";
