/** Calls of the JSON API. */

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const storeToken = (token) => sessionStorage.setItem("token", token);

/** Sends `body` by POST, or without one sends GET. Throws `ApiError` with a message for the user. */
export async function sendRequest(path, body) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  let response;
  try {
    response = await fetch(`api/${path}`, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body) });
  } catch {
    throw new ApiError("The server does not answer. Check that jumpflow serve is still running.");
  }
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new ApiError(isJson ? (await response.json()).detail : await response.text(), response.status);
}

export const fetchJson = async (path, body) => (await sendRequest(path, body)).json();

/** Returns a function that runs `task`, or runs it once more after the run in progress. So requests never queue up. */
export function coalesceCalls(task) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isPending) {
        isPending = false;
        await task(() => isPending);
      }
    } finally {
      isRunning = false;
    }
  };
}
