// It runs before the frame is drawn: the other theme never flashes, and meanwhile the server
// makes the page.
document.documentElement.dataset.theme = localStorage.theme ?? "";
const isSigningIn = /^\/web\/sign-in\/*$/.test(location.pathname);

async function ask(url, options) {
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": localStorage.csrf ?? "" };
  let response;
  try {
    response = await fetch(url, { headers, ...options });
  } catch {
    throw new Error("The server does not answer. Is it running?");
  }
  if (response.status === 401 && !isSigningIn) location.assign("/web/sign-in");
  return response;
}

const filling = isSigningIn ? null : ask(location.href);
filling?.catch(() => {}); // app.js tells of it
