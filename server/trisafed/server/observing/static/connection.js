// Asks the server for the run, again and again, and says how the asking goes.

const POLL_MS = 1000;
const SLOW_MS = 2000; // longer than the last answer took, from which the page no longer calls itself live
const LONGEST_MS = 15000;
const HIDDEN_WAIT = 10; // seconds that the server holds a hidden page's request, unless it ends
const token = new URLSearchParams(location.search).get("token");
const headers = token ? { "TrisaFed-Token": token } : {};
const viewer = Math.random().toString(36).slice(2);

// The view, or what the server has against the request, or neither if it does not answer.
async function request(fields, signal) {
  const given = new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null));
  try {
    const answer = await fetch(`api/run?${given}`, { headers, signal });
    if (answer.ok) return { view: await answer.json() };
    // A proxy has error pages of its own.
    const isOurs = answer.headers.get("Content-Type")?.startsWith("text/plain") && answer.status !== 502;
    return isOurs ? { refusal: await answer.text() } : {};
  } catch {
    return {};
  }
}

// Returns a function that asks at once, for when `query()` has changed.
export function follow(query, onAnswer, onSlow) {
  let timer, current;
  let took = 0;
  async function poll(wait = 0) {
    clearTimeout(timer);
    current?.abort();
    const own = (current = new AbortController());
    const timers = [setTimeout(onSlow, 1000 * wait + took + SLOW_MS), setTimeout(() => own.abort(), LONGEST_MS)];
    const began = performance.now();
    const answer = await request({ ...query(), viewer, wait }, own.signal);
    timers.forEach(clearTimeout);
    if (own !== current) return; // the user has asked for something else since
    if (answer.view && !wait) took = performance.now() - began;
    try {
      onAnswer(answer);
    } finally {
      if (answer.view?.complete === false) poll();
      else if (answer.view && !answer.view.closed && document.hidden) poll(HIDDEN_WAIT);
      else timer = setTimeout(poll, POLL_MS);
    }
  }
  document.onvisibilitychange = () => poll();
  return () => poll();
}
