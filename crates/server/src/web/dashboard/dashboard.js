// The dashboard's start: signing in, and refreshing the page.

import { listen, tell } from "./actions.js";
import { $, call } from "./page.js";
import { showPeople, showQueue, showServers, showSessions, showTimeline } from "./pool.js";
import { lastDays, showUsage } from "./usage.js";

const REFRESH_MS = 1000;
const USAGE_REFRESH_MS = 10000;
const PATIENCE_MS = 20000;
const FILLED = ["#about", "#servers", "#timeline", "#sessions", "#queue", "#chart", "#usage", "#people", "#fields"];

function complain(text) {
  Object.assign($("#problem"), { textContent: text, hidden: !text });
  $("main").classList.toggle("stale", Boolean(text));
}

function showSignedIn(signedIn) {
  $("#sign-in").hidden = signedIn;
  $("main").hidden = $("#sign-out").hidden = !signedIn;
}

// Counts refreshes, so that the answer to one that has been overtaken is dropped.
let round = 0;
let timer;
let usageDue = 0;
let servers = [];

function signOut(why) {
  round++;
  clearTimeout(timer);
  sessionStorage.removeItem("token");
  usageDue = 0;
  servers = [];
  for (const part of FILLED) $(part).replaceChildren();
  $("dialog").close();
  tell("");
  showSignedIn(false);
  complain(why);
  $("#token").focus();
}

const get = (route, query) => call("GET", route, query, AbortSignal.timeout(PATIENCE_MS));

/** Gets what needs the pool's head. The rest of the page goes on while that is away. */
const getFromHead = (route) => get(route).catch((error) => ({ error: `Not available: ${error.message}` }));

async function refresh() {
  if (!sessionStorage.getItem("token")) return signOut("");
  const mine = ++round;
  clearTimeout(timer);
  try {
    const seconds = +$("#window").value;
    const days = lastDays(+$("#days").value);
    const viewer = await get("server");
    const [pool, queue, people, usage] = await Promise.all([
      get("pool", { seconds }),
      getFromHead("queue"),
      viewer.operator ? getFromHead("tokens") : {},
      Date.now() >= usageDue && get("pool/usage", { from: days[0], to: days.at(-1) }),
    ]);
    if (mine !== round) return;
    const who = `${viewer.tenant}${viewer.operator ? " (operator)" : ""}`;
    $("#about").textContent = [location.host, who, `version ${viewer.release}`, `CUDA ${viewer.cuda_version}`].join(" · ");
    servers = pool.servers;
    showServers(pool, viewer);
    showTimeline(servers, seconds);
    showSessions(servers, viewer);
    showQueue(queue);
    showPeople(people);
    $("#people-section").hidden = !viewer.operator;
    if (usage) {
      showUsage(usage, days, $("#grouping").value, $("#measure").value);
      usageDue = Date.now() + USAGE_REFRESH_MS;
    }
    showSignedIn(true);
    complain("");
  } catch (error) {
    if (mine !== round) return;
    if (error.status === 401) return signOut(`Not signed in: ${error.message}.`);
    complain(error.status ? error.message : "The server does not answer. Trying again.");
  }
  timer = setTimeout(refresh, REFRESH_MS);
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const found = $("#token").value.match(/^[\s"']*(?:outboard:\/\/([\w.~-]+)@.*|([\w.~-]+)[\s"']*)$/);
  $("#token").value = "";
  if (!found) return complain("That is neither an outboard:// address nor a token.");
  sessionStorage.setItem("token", found[1] ?? found[2]);
  refresh();
});
$("#sign-out").addEventListener("click", () => signOut(""));
$("main").addEventListener("change", () => {
  usageDue = 0;
  refresh();
});
listen(() => servers, refresh);
refresh();
