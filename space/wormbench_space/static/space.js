// Progressive enhancement: the server renders every page, and every form works without this script.

import { observeCharts } from "./charts.js";
import { abortRequests, createAlert, createElement, sendRequest } from "./requests.js";

const HTTP_GONE = 410;
const getElement = (id) => document.getElementById(id);

// Show `message` in place of the current result, which stays available under its own URL.
function replaceOutcome(message) {
  abortRequests();
  getElement("outcome").replaceChildren(message);
  message.scrollIntoView({ block: "nearest" });
}

// Give the error its own history entry, so that Back returns to the previous result.
function showUploadError(form, message) {
  replaceOutcome(createAlert(message));
  if (new URL(location).searchParams.has("result")) {
    history.pushState(null, "", `./${new URL(form.action).search}`);
    addEventListener("popstate", () => location.reload());
  }
}

// A browser cannot read a file that was modified after it was selected.
const isReadable = (file) => file.slice(0, 1).arrayBuffer().then(() => true, () => false);

// Without `file`, score the task's example.
async function uploadFile(form, file) {
  const maxBytes = Number(form.dataset.maxBytes);
  if (file?.size > maxBytes) {
    return showUploadError(form, `${file.name} is too large. The limit is ${maxBytes >> 20} MB.`);
  }
  replaceOutcome(createElement("p", { textContent: `Scoring ${file?.name ?? "the example"}…`, role: "status" }));
  const body = new FormData(form);
  body.set(file ? "file" : "example", file ?? "on");
  try {
    const { url } = await sendRequest("upload", form.action, "json", { method: "POST", body });
    location.assign(url);
  } catch (error) {
    const isStale = file && !error.status && !(await isReadable(file));
    showUploadError(form, isStale ? `${file.name} has changed since you chose it. Choose it again.` : error.message);
  }
}

function initializeUploadForm(form) {
  const input = form.elements.file;
  let selectedFile;
  const uploadSelection = () => {
    selectedFile = input.files[0] ?? selectedFile;
    input.value = ""; // so that selecting the same file fires another change event
    if (selectedFile) uploadFile(form, selectedFile);
  };
  form.addEventListener("change", uploadSelection);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (event.submitter?.name === "example") uploadFile(form);
  });
  uploadSelection(); // a file may have been selected before this script loaded
}

// Replace only the options that changed, since replacing a select would interrupt typing in it.
function synchronizeSelects(form, page) {
  const selector = `select[form="${form.id}"]`;
  for (const updated of page.querySelectorAll(selector)) {
    const select = document.querySelector(`${selector}[name="${CSS.escape(updated.name)}"]`);
    if (select.textContent !== updated.textContent) select.replaceChildren(...updated.children);
  }
}

// Fetch the page that `form` would load, and replace the contents of `region` with its copy there.
async function updateRegion(form, region) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  const path = new URL(form.action).pathname;
  history.replaceState(null, "", `${path}?${query}`);
  region.ariaBusy = true;
  try {
    const html = await sendRequest(region.id, `${form.dataset.source ?? path}?${query}`, "text");
    const page = createElement("template", { innerHTML: html }).content;
    synchronizeSelects(form, page);
    region.replaceChildren(...page.getElementById(region.id).childNodes);
    observeCharts(region);
  } catch (error) {
    if (error.status === HTTP_GONE) return replaceOutcome(createAlert(error.message));
    const retry = createElement("button", { textContent: "Try again", onclick: () => updateRegion(form, region) });
    region.replaceChildren(createAlert(error.message), retry);
  }
  region.ariaBusy = false;
}

// Download through fetch, so that a failure is reported on the page.
async function downloadFile(link) {
  getElement("download-error")?.remove();
  link.ariaBusy = true;
  try {
    const href = URL.createObjectURL(await sendRequest(link.href, link.href, "blob"));
    createElement("a", { href, download: link.pathname.split("/").pop() }).click();
  } catch (error) {
    if (error.status === HTTP_GONE) return replaceOutcome(createAlert(error.message));
    link.parentElement.after(Object.assign(createAlert(error.message), { id: "download-error" }));
    getElement("download-error").scrollIntoView({ block: "nearest" });
  }
  link.ariaBusy = false;
}

function initializeResult(result) {
  if (!location.hash) getElement("headline").scrollIntoView({ block: "nearest" });
  const expire = () => {
    if (result.isConnected) replaceOutcome(createAlert("This result has expired. Upload the file again."));
  };
  setTimeout(expire, 1000 * result.dataset.remainingSeconds);
}

document.body.classList.add("scripted");
document.addEventListener("input", ({ target }) => {
  const regionId = target.closest("[data-updates]")?.dataset.updates;
  if (regionId) updateRegion(target.form, getElement(regionId));
});
document.addEventListener("click", (event) => {
  if (!event.target.matches("[data-download]")) return;
  event.preventDefault();
  downloadFile(event.target);
});
// A page that is restored from the back-forward cache may be stale.
addEventListener("pageshow", (event) => event.persisted && location.reload());

if (getElement("result")) initializeResult(getElement("result"));
if (getElement("upload")) initializeUploadForm(getElement("upload"));
// Behind a proxy, only the browser knows the public URL.
if (getElement("server-url")) getElement("server-url").textContent = new URL(".", location);
// The OAuth flow needs first-party cookies, so it cannot run in a frame.
if (getElement("sign-in") && parent !== self) getElement("sign-in").target = "_blank";
observeCharts(document);
