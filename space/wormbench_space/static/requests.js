// Requests to the server, and the elements that report their progress and errors.

const activeRequests = new Map();

class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Abort any earlier request with the same `key`. The promise of an aborted request never settles.
export async function sendRequest(key, url, bodyType, options = {}) {
  activeRequests.get(key)?.abort();
  activeRequests.set(key, new AbortController());
  const { signal } = activeRequests.get(key);
  let error = new RequestError("The server could not be reached. Check your connection, and try again.");
  try {
    const response = await fetch(url, { ...options, signal });
    if (response.ok) return await response[bodyType]();
    error = new RequestError(`The server failed (status ${response.status}). Try again in a minute.`);
    const { detail } = await response.json();
    if (typeof detail === "string") error = new RequestError(detail, response.status);
  } catch {
    if (signal.aborted) return new Promise(() => {});
  }
  throw error;
}

export function abortRequests() {
  for (const controller of activeRequests.values()) controller.abort();
}

export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const createAlert = (textContent) => createElement("p", { textContent, role: "alert", className: "error" });
