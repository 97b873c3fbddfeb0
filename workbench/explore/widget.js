// The front end of wb.explore. It imports nothing, and users' text only ever enters the page as text nodes.

const SVG = "http://www.w3.org/2000/svg";
const TRUE = "#0072b2", FALSE = "#d55e00";
// The slider of ITI's alpha, and that of a given intervention's multiple.
const SIGMAS = { reach: 10, step: 0.25, unit: "σ" }, TIMES = { reach: 3, step: 0.1, unit: "times" };
const PATIENCE = 1500; // milliseconds, for the kernel to say that it has begun
const UNANSWERED = "The kernel has not answered, so the faded results are out of date. " +
  "If it is busy, wait. If it was restarted, run the cells up to this one again.";

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  // JupyterLab takes a key as a shortcut unless the focused element itself, not a parent, has this mark.
  if (node.matches("button, input, textarea, summary, [tabindex]")) node.dataset.lmSuppressShortcuts = "true";
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) => build(document.createElementNS(SVG, tag), attributes, children);

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const short = (number) => String(Number(number.toPrecision(2)));
const signed = (number) => (number > 0 ? "+" : "") + short(number);
const same = (one, other) => one[0] === other[0] && one[1] === other[1];
const tint = (positive, strength) => `background: rgba(${positive ? "0, 114, 178" : "213, 94, 0"}, ${0.5 * strength})`;
const failure = (message) => html("p", { class: "error", role: "alert" }, message);

// A colour from a plotly scale, whose stops run from 0 to 1.
function shade({ colours, low, high }, value) {
  const level = Math.min(1, (value - low) / (high - low));
  const next = Math.max(1, colours.findIndex(([stop]) => stop >= level));
  const [[from, under], [to, over]] = [colours[next - 1], colours[next]];
  return `color-mix(in srgb, ${under}, ${over} ${Math.max(0, (100 * (level - from)) / (to - from)).toFixed(1)}%)`;
}

function send(model, name, value) {
  model.set(name, value);
  model.save_changes();
}
const onEnter = (act) => (event) => event.key === "Enter" && act(event);

function toggle(model, pair) {
  const chosen = model.get("chosen"), others = chosen.filter((each) => !same(each, pair));
  send(model, "chosen", others.length < chosen.length ? others : [...chosen, pair]);
}

// ---- The map ----

function headMap(model, watch) {
  const { title, accuracy, scale, luck } = model.get("head_map");
  const [layers, heads] = [accuracy.length, accuracy[0].length];
  const width = Math.max(7, Math.min(28, Math.floor(290 / heads)));
  const height = Math.max(7, Math.min(28, Math.floor(400 / layers)));
  const tick = (index, size) => html("span", {}, size >= 18 || index % 5 === 0 ? String(index) : "");
  const grid = html("div", {
    class: "grid",
    style: `grid-template-columns: 22px repeat(${heads}, ${width}px); grid-template-rows: repeat(${layers}, ${height}px) 16px`,
  });
  const cells = [];
  for (let layer = layers - 1; layer >= 0; layer--) {
    grid.append(tick(layer, height));
    accuracy[layer].forEach((value, head) => {
      const label = `Layer ${layer}, head ${head}: ${percent(value)}`;
      const cell = html("button", {
        title: label,
        "aria-label": label,
        style: `background: ${shade(scale, value)}`,
        onclick: (event) => (event.shiftKey ? toggle(model, [layer, head]) : send(model, "selected", [layer, head])),
      });
      cells.push([cell, [layer, head]]);
      grid.append(cell);
    });
  }
  grid.append(html("span"), ...accuracy[0].map((_, head) => tick(head, width)));
  watch(["selected", "chosen"], () => {
    for (const [cell, pair] of cells) {
      cell.classList.toggle("selected", same(pair, model.get("selected")));
      cell.classList.toggle("chosen", model.get("chosen").some((each) => same(each, pair)));
    }
  });
  const ramp = `background: linear-gradient(to right, ${scale.colours.map(([at, colour]) => `${colour} ${100 * at}%`)})`;
  return html("section", { class: "map" },
    html("h4", {}, "Probe accuracy"),
    html("p", { class: "note" }, title),
    html("div", { class: "axes" }, html("span", { class: "upright" }, "Layer"), html("div", {}, grid, html("div", {}, "Head"))),
    html("div", { class: "ramp" }, percent(scale.low), html("i", { style: ramp }), percent(scale.high)),
    html("p", { class: "note" }, luck === null ? "" : `Grey heads are no better than luck, ${percent(luck)}.`),
    html("p", { class: "note" }, "Click a head to read it. Shift-click to steer it; steered heads have a dot."),
  );
}

// ---- One head ----

function chart(label, [xTitle, x0, x1], [yTitle, y0, y1], marks) {
  const [left, right, top, bottom] = [46, 252, 8, 150];
  const x = (value) => left + ((value - x0) / (x1 - x0 || 1)) * (right - left);
  const y = (value) => bottom - ((value - y0) / (y1 - y0 || 1)) * (bottom - top);
  const text = (at, anchor, words, more = {}) => svg("text", { x: at[0], y: at[1], "text-anchor": anchor, ...more }, words);
  return svg("svg", { viewBox: "0 0 260 186", role: "img", "aria-label": label },
    svg("path", { d: `M${left - 4},${top}V${bottom + 4}H${right}`, class: "axis" }),
    text([left, bottom + 16], "start", short(x0)),
    text([right, bottom + 16], "end", short(x1)),
    text([left - 7, bottom], "end", short(y0)),
    text([left - 7, top + 8], "end", short(y1)),
    text([(left + right) / 2, 182], "middle", xTitle),
    text([0, 0], "middle", yTitle, { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
    ...marks(x, y),
  );
}

function scatter({ points, labels, texts }) {
  const range = (axis) => [Math.min, Math.max].map((pick) => pick(...points.map((point) => point[axis])));
  return chart("True and false activations", ["Along true minus false", ...range(0)], ["Main other direction", ...range(1)], (x, y) =>
    points.map(([a, b], i) => {
      const title = svg("title", {}, texts[i]);
      return labels[i]
        ? svg("circle", { cx: x(a), cy: y(b), r: 2.2, fill: TRUE, opacity: 0.55 }, title)
        : svg("path", { d: `M${x(a) - 2},${y(b) - 2}l4,4m0,-4l-4,4`, stroke: FALSE, opacity: 0.7 }, title);
    }));
}

function histogram({ edges, counts }) {
  const most = Math.max(...counts.flat());
  return chart("The probe's projection", ["Probe's log-odds of true", edges[0], edges.at(-1)], ["Examples", 0, most], (x, y) => [
    ...counts.flatMap((own, side) => own.map((count, bin) =>
      svg("rect", {
        x: x(edges[bin]), width: x(edges[bin + 1]) - x(edges[bin]), y: y(count), height: y(0) - y(count),
        fill: side ? FALSE : TRUE, opacity: 0.55,
      }))),
    svg("path", { d: `M${x(0)},${y(0)}V${y(most)}`, class: "axis", "stroke-dasharray": "3 3" }),
  ]);
}

function example({ question, tokens, values, logit, true: isTrue }) {
  const coloured = tokens.map((token, i) => {
    if (values[i] === null) return html("span", { title: "Not kept in the activations" }, token);
    const sureness = Math.abs(Math.tanh(values[i] / 2));
    return html("span", { style: tint(values[i] > 0, sureness), title: `Log-odds ${signed(values[i])}` }, token);
  });
  const outcome = logit > 0 === isTrue ? "right" : "wrong";
  return html("li", {},
    html("span", { class: "note" }, `${isTrue ? "True" : "False"}, probe ${signed(logit)} (${outcome})`),
    html("span", {}, question, html("span", { class: "tokens" }, ...coloured)),
  );
}

function headPanel(model, watch) {
  const panel = html("section", { class: "head" });
  const box = html("input", { type: "checkbox", onchange: () => toggle(model, model.get("selected")) });
  watch(["selected", "chosen"], () => {
    box.checked = model.get("chosen").some((each) => same(each, model.get("selected")));
  });
  watch(["head"], () => {
    const view = model.get("head");
    if (view.error) return panel.replaceChildren(failure(view.error));
    panel.replaceChildren(
      html("div", { class: "row" },
        html("h4", {}, `Layer ${view.layer}, head ${view.head}: ${percent(view.accuracy)} held out`),
        html("label", {}, box, "Steer this head"),
        html("span", { style: `color: ${TRUE}` }, "● true"),
        html("span", { style: `color: ${FALSE}` }, "✕ false")),
      html("div", { class: "charts" }, scatter(view), histogram(view)),
      html("h5", {}, "Most right"), html("ul", {}, ...view.right.map(example)),
      html("h5", {}, "Most wrong, or least sure"), html("ul", {}, ...view.wrong.map(example)),
      html("p", { class: "note" }, "Colours are the probe applied to each token alone. The examples include those it was fitted on."),
    );
  });
  return panel;
}

// ---- What the head does ----

const visible = (token) => token.replaceAll("\n", "\\n");

function changes({ tokens, kl }) {
  const largest = Math.max(...tokens.map(({ change }) => Math.abs(change)));
  const cell = (source, sign) => html("span", { class: "words listed" },
    ...tokens.filter((each) => each.source === source && sign * each.change > 0)
      .sort((one, other) => sign * (other.change - one.change))
      .map(({ token, change }) =>
        html("span", { style: tint(sign > 0, Math.abs(change) / largest), title: `${signed(change)} nats` }, visible(token))));
  const heading = (words, size) => html("h5", {}, words, html("span", { class: "note" }, ` KL ${size.toFixed(3)}`));
  return html("div", { class: "changes" },
    html("span"), heading("This head, on its highest examples", kl[0]), heading("A random direction of the same size", kl[1]),
    html("span", { class: "note" }, "Promotes"), cell("subject", 1), cell("random", 1),
    html("span", { class: "note" }, "Suppresses"), cell("subject", -1), cell("random", -1),
  );
}

function attention({ attention: weights, attention_tokens: tokens }) {
  const look = (query) => spans.forEach((span, key) => {
    span.style.cssText = tint(true, weights[query][key] / (Math.max(...weights[query]) || 1));
    span.title = percent(weights[query][key]);
    span.classList.toggle("query", key === query);
  });
  const spans = tokens.map((token, i) => html("span", { onmouseenter: () => look(i) }, visible(token)));
  look(tokens.length - 1);
  return html("p", { class: "words attention", onmouseleave: () => look(tokens.length - 1) }, ...spans);
}

function explanation(model, watch) {
  const panel = html("section", { class: "explanation" });
  const ends = (title, texts) => html("div", {}, html("h5", {}, title), html("ul", {}, ...texts.map((each) =>
    html("li", {}, html("span", { class: "note" }, `${each.true ? "True" : "False"}, ${signed(each.value)}`), each.text))));
  watch(["explanation"], () => {
    const view = model.get("explanation");
    if (view.error) return panel.replaceChildren(view.error === model.get("head").error ? "" : failure(view.error));
    panel.replaceChildren(
      changes(view),
      html("div", { class: "ends" }, ends("Highest along true minus false", view.highest), ends("Lowest", view.lowest)),
      html("h5", {}, "Attention ", html("span", { class: "note" }, "from the underlined token; point at another to change it")),
      attention(view),
    );
  });
  return panel;
}

// ---- Steering ----

function headChooser(model, watch) {
  const { ranked } = model.get("head_map"), chips = html("span", { class: "chips" });
  const takeTop = () => send(model, "chosen", ranked.slice(0, Math.max(0, count.valueAsNumber || 0)));
  const count = html("input", {
    type: "number", min: 0, max: ranked.length, value: model.get("chosen").length, "aria-label": "K", onkeydown: onEnter(takeTop),
  });
  watch(["chosen"], () => {
    const chosen = model.get("chosen").map((pair) =>
      html("button", { title: "Stop steering this head", onclick: () => toggle(model, pair) }, `L${pair[0]} H${pair[1]} ×`));
    chips.replaceChildren(...(chosen.length ? chosen : ["No head is chosen."]));
  });
  return html("div", { class: "row" }, html("b", {}, "Heads"), html("button", { onclick: takeTop }, "Take the top"), count, chips);
}

function strength(model, watch, { reach, step, unit }) {
  const commit = (event) => Number.isFinite(event.target.valueAsNumber) && send(model, "alpha", event.target.valueAsNumber);
  const exact = html("input", { type: "number", step: "any", "aria-label": "Exact alpha", onchange: commit });
  const slider = html("input", {
    type: "range", step, "aria-label": "Strength", onchange: commit, oninput: () => (exact.value = slider.value),
  });
  watch(["alpha"], () => {
    const alpha = model.get("alpha");
    slider.max = Math.max(reach, Number(slider.max), Math.ceil(Math.abs(alpha)));
    slider.min = -slider.max;
    slider.value = exact.value = alpha;
  });
  return html("div", { class: "row" }, html("b", {}, "Strength"), slider, exact, unit);
}

function promptBox(model, watch) {
  // Of a conversation, the box holds the last message.
  const turns = () => (Array.isArray(model.get("prompt")) ? model.get("prompt") : null);
  const commit = () =>
    send(model, "prompt", turns() ? [...turns().slice(0, -1), { ...turns().at(-1), content: area.value }] : area.value);
  const earlier = html("div", { class: "note" });
  const area = html("textarea", {
    rows: 2,
    "aria-label": "Prompt",
    onchange: commit,
    onkeydown: onEnter((event) => {
      if (!(event.ctrlKey || event.metaKey || event.shiftKey)) return;
      event.preventDefault();
      commit();
    }),
  });
  watch(["prompt"], () => {
    area.value = turns() ? turns().at(-1)?.content : model.get("prompt");
    earlier.replaceChildren(...(turns() ?? []).slice(0, -1).map(({ role, content }) => html("p", {}, `${role}: ${content}`)));
  });
  return html("div", {}, earlier,
    html("div", { class: "row" }, html("b", {}, "Prompt"), area, html("button", { onclick: commit }, "Generate")));
}

function texts(model, watch) {
  const panel = html("div", { class: "texts", "aria-live": "polite" });
  watch(["steering"], () => {
    const { error, base, steered, kl, damaged, passages } = model.get("steering");
    if (error) return panel.replaceChildren(failure(error));
    const cost = `KL ${Math.max(kl, 0).toFixed(3)} nats on ${passages} passages${damaged ? ": the model is damaged" : ""}`;
    panel.replaceChildren(
      html("div", {}, html("h5", {}, "Base"), html("pre", { class: "base" }, base)),
      html("div", {},
        html("h5", {}, "Steered ", html("span", { class: damaged ? "kl error" : "kl note" }, cost)),
        html("pre", { class: "steered" }, steered)),
    );
  });
  return panel;
}

function render({ model, el }) {
  const listeners = [];
  function watch(names, draw) {
    for (const name of names) {
      model.on(`change:${name}`, draw);
      listeners.push([`change:${name}`, draw]);
    }
    draw();
  }
  const code = html("pre", { class: "code" });
  const notice = html("p", { class: "notice", role: "status" });
  const hasHeads = Boolean(model.get("head_map"));
  const steer = html("section", { class: "steer" },
    strength(model, watch, hasHeads ? SIGMAS : TIMES), promptBox(model, watch), texts(model, watch));
  const leave = (event) => event.key === "Escape" && el.closest("[tabindex]")?.focus();
  // The classes keep notebooks from typesetting dollar signs. With a tabindex, a click anywhere keeps the keys here.
  const root = html("div", { class: "wb-explore tex2jax_ignore mathjax_ignore", tabindex: -1, onkeydown: leave },
    steer, notice, html("details", {}, html("summary", {}, "Code for this view"), code));
  // JupyterLab cancels Enter in any box inside a cell, with a listener on the box. This keeps the event from it.
  root.addEventListener("beforeinput", (event) => event.stopPropagation(), { capture: true });
  if (hasHeads) {
    root.prepend(html("div", { class: "top" }, headMap(model, watch), headPanel(model, watch)), explanation(model, watch));
    steer.prepend(headChooser(model, watch));
  }

  // A live kernel answers every change of a control by turning `busy` on and off. A restarted one says nothing.
  let timer;
  watch(["selected", "chosen", "alpha", "prompt"], () => {
    timer ??= setTimeout(() => (notice.textContent = UNANSWERED), PATIENCE);
  });
  watch(["busy"], () => {
    timer = clearTimeout(timer);
    notice.textContent = "";
    root.setAttribute("aria-busy", model.get("busy"));
  });
  watch(["code"], () => (code.textContent = model.get("code")));
  el.append(root);
  return () => listeners.forEach(([event, draw]) => model.off(event, draw));
}

export default { render };
