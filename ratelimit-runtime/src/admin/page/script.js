// Keys are clients' text, so everything goes into the page as text nodes and never as markup.
const REFRESH_MS = 2000;
const PATIENCE_MS = 5000;
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const sum = (values) => values.reduce((all, value) => all + value, 0);
let overview, heardAt;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const note = (text) => element("p", { className: "quiet" }, text);

function table(headings, rows, whenEmpty) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return rows.length ? element("table", {}, row("th", headings), ...rows.map((it) => row("td", it))) : note(whenEmpty);
}

// Keeps the keyboard's place.
function fill(id, ...children) {
  const focused = byId(id).contains(document.activeElement) && document.activeElement.id;
  byId(id).replaceChildren(...children);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

function span(seconds) {
  if (seconds === null) return "never";
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

async function call(path, order) {
  const post = order && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(order) };
  const url = `${location.origin}${location.pathname.replace(/\/$/, "")}/api/${path}`;
  const response = await fetch(url, { ...post, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("the server does not answer");
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  const failure = await response.json().catch(() => ({}));
  throw new Error(failure.error ?? `the server answers ${response.status}`);
}

const anchor = (policy) => `#${encodeURIComponent(policy.name)}`;
const shownPolicy = () => overview.policies.find((it) => anchor(it) === location.hash) ?? overview.policies[0];

function describe(ruling) {
  if (ruling.type !== "override") return ruling.type === "ban" ? "Banned" : "Blocked";
  const numbers = ruling.limit === null ? "No limit" : `Limit ${number(ruling.limit)}`;
  const details = [ruling.burst && `burst ${number(ruling.burst)}`, ruling.name && `for ${ruling.name}`];
  return [numbers, ...details, ruling.in_config && "in the config"].filter(Boolean).join(", ");
}

function drawChart({ admitted, refused }) {
  const peak = Math.max(...admitted.map((count, step) => count + refused[step]));
  const bars = (counts, floor) =>
    counts.map((count, step) => `M${step} ${peak - floor(step)}h.8v${-count}h-.8z`).join("");
  byId("chart").setAttribute("viewBox", `0 0 ${admitted.length} ${peak || 1}`);
  byId("admitted-bars").setAttribute("d", bars(admitted, () => 0));
  byId("refused-bars").setAttribute("d", bars(refused, (step) => admitted[step]));
  fill("admitted", number(sum(admitted)));
  fill("refused", number(sum(refused)));
  fill("peak", number(peak / overview.step_seconds));
}

function draw() {
  const { store, policies } = overview;
  const policy = shownPolicy();
  const place = { memory: "In memory", file: "File", redis: "Redis" }[store.kind];
  fill("store", `${place}: ${store.available ? "healthy" : "unavailable"}`);
  byId("store").classList.toggle("bad", !store.available);
  if (!policy) return fill("name", "No policies");

  fill("policies", ...policies.map((it) => {
    const refused = element("span", { className: "bad", title: "Refused" }, sum(it.refused) ? number(sum(it.refused)) : "");
    return element("a", { href: anchor(it), id: `policy-${it.name}`, ariaCurrent: it === policy ? "page" : null }, it.name, refused);
  }));
  fill("name", policy.name);
  fill("limits", policy.limits.join("\n") || "No limit");
  fill("handlers", policy.handlers.join(", "));
  drawChart(policy);

  const link = (list, { id, kind, label, type, name }) => {
    const onclick = () => open({ policy: policy.name, id, kind });
    return element("button", { className: "key", id: [list, id, type, name].join("-"), title: kind, onclick }, label);
  };
  for (const [list, keys, whenEmpty] of [["busiest", policy.busiest, "No requests."], ["most-refused", policy.most_refused, "Nobody was refused."]]) {
    const rows = keys.map((key) => [link(list, key), number(key.admitted), number(key.refused)]);
    fill(list, table(["Key", "Admitted", "Refused"], rows, whenEmpty));
  }
  const rows = policy.rulings.map((it) => [link("rulings", it), describe(it), span(it.ends_in)]);
  fill("rulings", table(["Key", "Status", "Ends in"], rows, "None."));
  const listed = new Set(policy.rulings.filter((it) => !it.in_config).map((it) => it.id)).size;
  fill("more", listed < policy.ruled_keys ? `${listed} of ${number(policy.ruled_keys)} keys; look up the others` : "");
}

async function refresh() {
  let trouble = "";
  try {
    [overview, heardAt] = [await call("overview"), new Date()];
    draw();
  } catch (error) {
    trouble = `Lost the server: ${error.message}. ${heardAt ? `These figures are from ${heardAt.toLocaleTimeString()}.` : ""}`;
    fill("store", "Not connected");
    byId("store").classList.add("bad");
  }
  document.body.classList.toggle("stale", trouble !== "");
  trouble ||= overview.enabled ? "" : "Rate limiting is switched off: every request passes.";
  if (byId("trouble").textContent !== trouble) fill("trouble", trouble);
  byId("trouble").hidden = !trouble;
}

function tell(text, isBad) {
  fill("outcome", text);
  byId("outcome").classList.toggle("bad", isBad);
}

function keySection(order, key) {
  const usage = (key.usage ?? []).map((it) => [it.name, number(it.used), number(it.limit), it.resets_in ? span(it.resets_in) : "–"]);
  const whenEmpty = key.usage ? "No usage to show: a plan chooses its limits, or it has none." : "The store is out of reach.";
  const section = element("section", {},
    element("h2", {}, key.label),
    note(`${order.policy}, by ${key.kind}`),
    table(["Limit", "Used", "Of", "Resets in"], usage, whenEmpty),
    table(["Status", "Ends in"], key.rulings.map((it) => [describe(it), span(it.ends_in)]), ""),
    byId("actions").content.cloneNode(true));
  section.querySelectorAll("form button").forEach((button, place) => (button.id = `action-${place}-${key.id}`));
  section.onsubmit = (event) => {
    event.preventDefault();
    act(order, key, event.target.dataset.action, new FormData(event.target, event.submitter));
  };
  return section;
}

async function act(order, { kind }, action, form) {
  const unlimited = form.has("unlimited");
  const numbers = {
    seconds: form.get("minutes") ? form.get("minutes") * 60 : null,
    limit: form.get("limit") && !unlimited ? Number(form.get("limit")) : null,
    name: form.get("name") || null,
  };
  try {
    await call(action, { ...order, kind, ...numbers, unlimited });
    await Promise.all([lookUp(order), refresh()]);
    tell("Done.", false);
  } catch (error) {
    tell(`Failed: ${error.message}.`, true);
  }
}

async function lookUp(order) {
  fill("found", ...(await call("lookup", order)).map((key) => keySection(order, key)));
}

async function open(order) {
  fill("found");
  tell("", false);
  byId("key").showModal();
  await lookUp(order).catch((error) => tell(`Failed: ${error.message}.`, true));
}

byId("lookup").onsubmit = (event) => {
  event.preventDefault();
  open({ policy: shownPolicy().name, key: byId("typed").value });
  byId("typed").value = "";
};
addEventListener("hashchange", () => overview && draw());

for (;;) {
  await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
