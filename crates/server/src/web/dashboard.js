// The dashboard. It builds every node with `make`, which takes strings as text, so nothing that a user wrote is markup.

const REFRESH_MS = 1000;
const USAGE_REFRESH_MS = 10000;
const PATIENCE_MS = 10000;
const MAX_LANES = 12;

const $ = (selector) => document.querySelector(selector);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Leaves what has not changed alone, so that a selection in it survives. */
function fill(selector, nodes) {
  const parent = $(selector);
  const same = nodes.length === parent.children.length && nodes.every((it, at) => it.isEqualNode(parent.children[at]));
  if (!same) parent.replaceChildren(...nodes);
}

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function time(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${+(seconds / size).toFixed(1)} ${unit}`;
}

/** A part of a track. Its ends are fractions. */
function bar(className, from, to, title) {
  const node = make("i", { className, title });
  Object.assign(node.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
  return node;
}

const faint = (text) => make("div", { className: "faint" }, text);
const cell = (text, className = "") => make("td", { className, title: text }, text);
const orElse = (rows, text) => (rows.length ? rows : [make("tr", {}, make("td", { colSpan: 8 }, faint(text)))]);

function showGpus(gpus, sessions, operator) {
  fill("#gpus", gpus.map((gpu) => {
    const held = sum(sessions.flatMap((it) => it.gpus).filter((it) => it.index === gpu.index).map((it) => it.used_bytes));
    const text = `${operator ? "Programs hold" : "You hold"} ${bytes(held)} of ${bytes(gpu.memory_bytes)}`;
    const bars = held ? [bar("own", 0, Math.min(1, held / gpu.memory_bytes), text)] : [];
    return make("div", { className: "gpu" },
      make("h2", { title: gpu.uuid }, `GPU ${gpu.index} · ${gpu.name}`),
      make("div", { className: "track" }, ...bars),
      make("div", {}, text),
      faint(`${gpu.sessions} session${gpu.sessions === 1 ? "" : "s"} · ${bytes(gpu.used_bytes)} in use on the card`
        + ` · ${bytes(gpu.free_bytes)} free`));
  }));
}

function showTimeline(gpus, { now_ms, spans }, seconds) {
  const place = (ms) => 1 - (now_ms - ms) / (1000 * seconds);
  const lane = (label, content) => make("div", { className: "lane" }, make("span", { title: label }, label), content);
  const nodes = gpus.flatMap((gpu) => {
    const bySession = new Map();
    for (const span of spans.filter((span) => span.gpu === gpu.index)) {
      if (!bySession.has(span.session)) bySession.set(span.session, []);
      bySession.get(span.session).push(span);
    }
    const label = ([first]) => `${first.tenant} ${first.session}`;
    const latest = [...bySession.values()].sort((a, b) => b.at(-1).to_ms - a.at(-1).to_ms).slice(0, MAX_LANES);
    const lanes = latest.sort((a, b) => label(a).localeCompare(label(b))).map((own) => {
      const bars = own.map(({ state, from_ms, to_ms }) =>
        bar(state, place(from_ms), place(to_ms), `${state} for ${time((to_ms - from_ms) / 1000)}`));
      return lane(label(own), make("div", { className: "track" }, ...bars));
    });
    if (bySession.size > MAX_LANES) lanes.push(faint(`and ${bySession.size - MAX_LANES} more`));
    return [make("h3", {}, `GPU ${gpu.index}`), ...(lanes.length ? lanes : [faint("No sessions in this time")])];
  });
  const ticks = [1, 0.75, 0.5, 0.25, 0].map((part) => make("span", {}, part ? `−${time(part * seconds)}` : "now"));
  fill("#timeline", [...nodes, lane("", make("div", { className: "axis faint" }, ...ticks))]);
}

function showSessions(sessions) {
  const rows = sessions.map(({ id, tenant, gpus, state, age_seconds, process }) => make("tr", {},
    cell(id), cell(tenant), cell(gpus.map((gpu) => gpu.index).join(", ")), cell(state),
    cell(bytes(sum(gpus.map((gpu) => gpu.used_bytes))), "number"), cell(time(age_seconds), "number"),
    cell(`${process.host}:${process.pid}`), cell(process.command, "command")));
  fill("#sessions", orElse(rows, "None. Start one with: outboard run -- PROGRAM"));
}

function showUsage({ usage, problems }) {
  const rows = usage.sort((a, b) => b.day.localeCompare(a.day)).map((row) => {
    const times = [row.gpu_seconds, row.held_seconds, row.waiting_seconds].map(time);
    const figures = [...times, (row.memory_gib_seconds / 3600).toFixed(2), bytes(row.peak_memory_bytes)];
    return make("tr", {}, cell(row.day), cell(row.tenant), ...figures.map((text) => cell(text, "number")));
  });
  fill("#usage", [...orElse(rows, "None"), ...problems.flatMap((problem) => orElse([], problem))]);
}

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

function signOut(why) {
  round++;
  clearTimeout(timer);
  sessionStorage.removeItem("token");
  usageDue = 0;
  for (const part of ["#about", "#gpus", "#timeline", "#sessions", "#usage"]) $(part).replaceChildren();
  showSignedIn(false);
  complain(why);
  $("#token").focus();
}

async function get(route) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`api/v1/${route}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

async function refresh() {
  if (!sessionStorage.getItem("token")) return signOut("");
  const mine = ++round;
  clearTimeout(timer);
  try {
    const seconds = +$("#window").value;
    const routes = ["server", "gpus", "sessions", `timeline?seconds=${seconds}`];
    const [server, { gpus }, { sessions }, timeline] = await Promise.all(routes.map(get));
    const weekAgo = new Date(timeline.now_ms - 6 * 86400e3).toISOString().slice(0, 10);
    const usage = Date.now() >= usageDue && (await get(`usage?from=${weekAgo}`));
    if (mine !== round) return;
    const who = `${server.tenant}${server.operator ? " (operator)" : ""}`;
    const facts = [location.host, who, `version ${server.release}`, `CUDA ${server.cuda_version}`];
    $("#about").textContent = [...facts, ...(server.draining ? ["draining"] : [])].join(" · ");
    showGpus(gpus, sessions, server.operator);
    showTimeline(gpus, timeline, seconds);
    showSessions(sessions);
    if (usage) {
      showUsage(usage);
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
$("#window").addEventListener("change", refresh);
refresh();
