// The pool as it is now: its servers and GPUs, turns, sessions, queue and people.

import { button, bytes, cell, count, faint, fill, keyed, make, note, orElse, sum, time } from "./page.js";

const MAX_LANES = 12;

/** A part of a track. Its ends are fractions. */
function bar(className, from, to, title) {
  const node = make("i", { className, title });
  Object.assign(node.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
  return node;
}

function gpuCard(gpu, sessions, seesAll) {
  const held = sum(sessions.flatMap((it) => it.gpus).filter((it) => it.index === gpu.index).map((it) => it.used_bytes));
  const text = `${seesAll ? "Programs hold" : "You hold"} ${bytes(held)} of ${bytes(gpu.memory_bytes)}`;
  const bars = held ? [bar("own", 0, Math.min(1, held / gpu.memory_bytes), text)] : [];
  return make("div", { className: "gpu" },
    make("h3", { title: gpu.uuid }, `GPU ${gpu.index} · ${gpu.name}`),
    make("div", { className: "track" }, ...bars),
    make("div", {}, text),
    faint(`${count(gpu.sessions, "session")} · ${bytes(gpu.used_bytes)} in use on the card · ${bytes(gpu.free_bytes)} free`));
}

export function showServers({ servers, unreachable }, viewer) {
  const gpus = servers.flatMap((it) => it.gpus);
  const total = [
    count(servers.length, "server"), count(gpus.length, "GPU"), `${gpus.filter((it) => !it.sessions).length} idle`,
    `${bytes(sum(gpus.map((it) => it.used_bytes)))} in use`,
  ];
  const blocks = servers.map(({ server, draining, gpus, sessions }) => {
    const heading = make("div", { className: "heading" }, make("h2", {}, draining ? `${server} · draining` : server));
    if (viewer.operator) heading.append(draining ? button("Resume", "resume", { server }) : button("Drain", "drain", { server }));
    const cards = gpus.map((gpu) => gpuCard(gpu, sessions, viewer.operator || viewer.observer));
    return keyed(server, make("div", { className: "server" }, heading, make("div", { className: "gpus" }, ...cards)));
  });
  const missing = unreachable.map(({ server, error }) => make("p", { className: "bad" }, `${server} is unreachable: ${error}`));
  fill("#servers", [faint(total.join(" · ")), ...missing, ...blocks]);
}

const lane = (label, content) => make("div", { className: "lane" }, make("span", { title: label }, label), content);

function lanesOf(gpu, { now_ms, spans }, seconds) {
  const place = (ms) => 1 - (now_ms - ms) / (1000 * seconds);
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
  return lanes;
}

export function showTimeline(servers, seconds) {
  const nodes = servers.flatMap(({ server, gpus, timeline }) => gpus.flatMap((gpu) => {
    const lanes = lanesOf(gpu, timeline, seconds);
    return lanes.length ? [make("h3", {}, `GPU ${gpu.index} of ${server}`), ...lanes] : [];
  }));
  const ticks = [1, 0.75, 0.5, 0.25, 0].map((part) => make("span", {}, part ? `−${time(part * seconds)}` : "now"));
  const axis = lane("", make("div", { className: "axis faint" }, ...ticks));
  fill("#timeline", nodes.length ? [...nodes, axis] : [faint("No sessions in this time")]);
}

export function showSessions(servers, viewer) {
  const rows = servers.flatMap(({ server, sessions }) => sessions.map(({ id, tenant, gpus, state, age_seconds, process }) => {
    const subject = { server, id, tenant };
    const buttons = [button("Park", "park", subject), button("Move", "move", subject), button("End", "end", subject)];
    return keyed(`${server} ${id}`, make("tr", {},
      cell(id), cell(tenant), cell(server), cell(gpus.map((gpu) => gpu.index).join(", ")), cell(state),
      cell(bytes(sum(gpus.map((gpu) => gpu.used_bytes))), "number"), cell(time(age_seconds), "number"),
      cell(`${process.host}:${process.pid}`), cell(process.command, "command"),
      make("td", { className: "actions" }, ...(viewer.observer ? [] : buttons))));
  }));
  fill("#sessions", orElse(rows, "None. Start one with: outboard run -- PROGRAM"));
}

export function showQueue({ jobs = [], waiting = 0, error }) {
  const rows = jobs.map((job) => {
    const needs = [count(job.gpus, "GPU"), job.model, job.memory_bytes && bytes(job.memory_bytes), job.exclusive && "exclusive"];
    return keyed(`${job.tenant} ${job.job}`, make("tr", {},
      cell(job.place, "number"), cell(job.tenant), cell(needs.filter(Boolean).join(", ")),
      cell(time(job.waited_seconds), "number"), cell(job.reason, "reason"), cell(job.command, "command")));
  });
  if (waiting > jobs.length) rows.push(note(`${count(waiting - jobs.length, "job")} of other tenants`));
  fill("#queue", orElse(rows, error ?? "No job waits."));
}

/** Writes a size that the API gives exactly, such as 1048576B or 50%, for reading. */
const size = (text) => (/^\d+B?$/.test(text) ? bytes(parseInt(text)) : text);

export function showPeople({ tokens = [], error }) {
  const rows = tokens.filter((token) => token.role !== "pod").map((token) => {
    const limits = {
      memory: token.memory ?? "all", weight: token.weight, class: token.class, gpus: token.max_gpus ?? "all",
      reserve: token.reserve ?? "none",
    };
    const expires = token.expires === null ? "never" : new Date(1000 * token.expires).toLocaleString("sv", { timeZone: "UTC" });
    const { name } = token;
    return keyed(name, make("tr", {},
      cell(name), cell(token.role), cell(size(limits.memory)), cell(limits.weight), cell(limits.class), cell(limits.gpus),
      cell(size(limits.reserve)), cell(expires),
      make("td", { className: "actions" }, button("Edit", "edit", { name, limits }), button("Revoke", "revoke", { name }))));
  });
  fill("#people", orElse(rows, error ?? "None"));
}
