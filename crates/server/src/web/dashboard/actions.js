// What the buttons do. An action that ends programs or needs more input asks first, in the page's one dialog.

import { $, call, make } from "./page.js";

const HINTS = {
  memory: "8G, 50% or all", weight: "1", class: "interactive, normal or batch", gpus: "2 or all", reserve: "4G or none",
  expires: "30d, 2040-06-30 or never",
};

/** What the open dialog does with its fields, when it is confirmed. */
let confirm;

const field = (label, input) => make("label", {}, label, input);

function ask(question, verb, fields, action) {
  $("#question").textContent = question;
  $("#confirm").textContent = verb;
  $("#fields").replaceChildren(...fields);
  $("#refusal").textContent = "";
  confirm = action;
  $("dialog").showModal();
}

const limitFields = (limits) => Object.entries(HINTS).map(([name, placeholder]) =>
  field(name, make("input", { name, placeholder, value: limits[name] ?? "", autocomplete: "off" })));

/** Returns the fields that are filled in, and differ from `before`. */
const changed = (values, before) =>
  Object.fromEntries(Object.entries(values).filter(([name, value]) => value.trim() && value !== `${before[name]}`));

const sessionRoute = (id, action = "") => `sessions/${encodeURIComponent(id)}${action}`;

/** Each action gets its button's subject and the pool's servers. One that is done returns what to tell the user. */
const ACTIONS = {
  async park({ server, id }) {
    const { contexts_stay } = await call("POST", sessionRoute(id, "/park"), { server });
    return `Parked session ${id}${contexts_stay ? `, but its context stays on the GPU, as ${contexts_stay}` : ""}.`;
  },
  move({ server, id }, servers) {
    const option = (text, query) => make("option", { value: JSON.stringify(query) }, text);
    const targets = servers.flatMap(({ server: to, gpus }) => [
      option(`${to}, any GPU`, { to }),
      ...gpus.map((gpu) => option(`${to}, GPU ${gpu.index}`, { to, gpu: gpu.index })),
    ]);
    const select = make("select", { name: "target" }, option("The GPU with the most free memory", {}), ...targets);
    ask(`Move session ${id}`, "Move", [field("to", select)], async ({ target }) =>
      (await call("POST", sessionRoute(id, "/move"), { server, ...JSON.parse(target) })).outcome);
  },
  end({ server, id, tenant }) {
    ask(`End session ${id} of ${tenant}? Its program loses the GPU.`, "End", [], async () => {
      await call("DELETE", sessionRoute(id), { server });
      return `Ended session ${id}.`;
    });
  },
  async drain({ server }) {
    await call("POST", "drain", { server });
    return `${server} lets its programs finish, and takes no new ones.`;
  },
  async resume({ server }) {
    await call("DELETE", "drain", { server });
    return `${server} takes new programs.`;
  },
  add() {
    const name = field("name", make("input", { name: "name", required: true, autocomplete: "off" }));
    ask("Add a person", "Add", [name, ...limitFields({})], async (values) => {
      const { address } = await call("POST", "tokens", changed(values, {}));
      return `Give this secret address to ${values.name}. It cannot be shown again: ${address}`;
    });
  },
  edit({ name, limits }) {
    ask(`Change the limits of ${name}`, "Save", limitFields(limits), async (values) => {
      await call("PATCH", "tokens", { name, ...changed(values, limits) });
      return `Changed the limits of ${name}.`;
    });
  },
  revoke({ name }) {
    ask(`Revoke the token of ${name}? That ends all its sessions.`, "Revoke", [], async () => {
      await call("DELETE", "tokens", { name });
      return `Revoked the token of ${name}.`;
    });
  },
};

const describe = (error) => (error.status ? error.message : "The server did not answer, so the outcome is not known.");

/** Shows what an action has done, or with no text hides that. */
export function tell(text) {
  $("#outcome span").textContent = text;
  $("#outcome").hidden = !text;
}

/** Makes the buttons work. `servers` returns the pool's servers, and `refresh` is called after each change. */
export function listen(servers, refresh) {
  $("main").addEventListener("click", async ({ target }) => {
    if (!target.dataset.action) return;
    try {
      const outcome = await ACTIONS[target.dataset.action](JSON.parse(target.dataset.subject ?? "{}"), servers());
      if (!outcome) return;
      tell(outcome);
      refresh();
    } catch (error) {
      tell(describe(error));
    }
  });
  $("dialog form").addEventListener("submit", async (event) => {
    event.preventDefault();
    $("#confirm").disabled = true;
    try {
      tell(await confirm(Object.fromEntries(new FormData(event.target))));
      $("dialog").close();
      refresh();
    } catch (error) {
      if ($("dialog").open) $("#refusal").textContent = describe(error);
      else tell(describe(error));
    }
    $("#confirm").disabled = false;
  });
  $("#cancel").addEventListener("click", () => $("dialog").close());
  $("#outcome button").addEventListener("click", () => tell(""));
}
