// Draws a report's charts and its table of trials. Users' text goes in only as textContent.
"use strict";

const { charts, table } = JSON.parse(document.getElementById("content").textContent);
const rowOf = new Map(table.rows.map((row) => [row[0], row]));
const tip = document.getElementById("tip");
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  showTips: false,
  doubleClickDelay: 500, // as desktops allow. Plotly's 300 ms is missed on a busy machine
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};

function element(tag, text = "", ...children) {
  const made = document.createElement(tag);
  made.textContent = text;
  made.append(...children);
  return made;
}

function shown(cell) {
  if (typeof cell !== "number" || Number.isSafeInteger(cell)) return String(cell ?? "");
  const rounded = Number(cell.toPrecision(5));
  return Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

function theme() {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const axis = {
    automargin: true,
    gridcolor: colour("rule"),
    zeroline: false,
    exponentformat: "e",
    minexponent: 5,
    minorloglabels: "complete",
    ticklabelstandoff: 6,
    title: { standoff: 12 },
  };
  const layout = {
    font: { family: style.fontFamily, size: 12.5, color: colour("ink") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 20, r: 36, t: 36, b: 30 },
    hovermode: "closest",
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "reversed" },
    xaxis: axis,
    yaxis: axis,
    annotationdefaults: {
      showarrow: false,
      xanchor: "left",
      xshift: 4,
      bgcolor: colour("halo"),
      font: { size: 11 },
    },
  };
  return { layout };
}

function showTip(plot, { points: [point], event }) {
  const row = rowOf.get(point.customdata);
  if (!row) return;
  const fields = table.header.map((name, at) => [name, row[at]]).slice(2, 26);
  const list = element("dl");
  for (const [name, cell] of fields) {
    if (cell !== null) list.append(element("dt", name), element("dd", shown(cell)));
  }
  const [across, up] = plot.layout.meta?.point ?? [];
  const here = across
    ? `${up} at ${across} ${point.x}: ${shown(point.y)}`
    : point.data.meta?.details[point.pointIndex];
  tip.replaceChildren(element("b", `Trial ${row[0]}, ${row[1]}`), element("div", here), list);
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(0, at + size + 20 < room ? at + 14 : at - size - 14);
  tip.style.left = tip.style.top = "0"; // to be measured at its full size
  const { offsetWidth, offsetHeight } = tip;
  tip.style.left = `${beside(event.clientX, offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(event.clientY, offsetHeight, innerHeight)}px`;
}

// Hides the lines of all trials but these, and narrows the table to them.
function pick(plot, chart, trials) {
  const traces = chart.data.filter((trace) => trace.x.length);
  const kept = ({ y, customdata }) => y.map((x, at) => (trials?.has(customdata[at]) ?? true ? x : null));
  Plotly.restyle(plot, { y: traces.map(kept), selectedpoints: null });
  listing.picked = trials;
  listTrials();
}

async function drawSection(id, choices) {
  const section = document.getElementById(id);
  const [plot, menu, scale] = [".plot", "select", "input"].map((x) => section.querySelector(x));
  const chosen = () => choices[menu?.selectedIndex ?? 0];
  function draw() {
    const { data, layout, height } = structuredClone(chosen()); // plotly writes into them
    plot.style.height = `${height}px`;
    plot.style.minWidth = `${layout.meta?.width ?? 0}px`;
    if (scale) scale.checked = layout.yaxis.type === "log";
    const traces = data.filter((x) => x.x.length).map((x) => ({ hoverinfo: "none", ...x }));
    const isFixed = layout.dragmode === "select";
    const config = isFixed ? { ...CONFIG, modeBarButtons: [["toImage"]] } : CONFIG;
    return Plotly.react(plot, traces, { ...layout, height, template: theme() }, config);
  }
  await draw();
  menu?.addEventListener("change", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  scale?.addEventListener("change", () => {
    const type = scale.checked ? "log" : "linear";
    Plotly.relayout(plot, { "yaxis.type": type, "yaxis.autorange": true });
  });
  plot.on("plotly_hover", (hover) => showTip(plot, hover));
  plot.on("plotly_unhover", () => (tip.hidden = true));
  plot.on("plotly_selected", (selection) => {
    const trials = selection?.points.map((point) => point.customdata) ?? [];
    if (trials.length) pick(plot, chosen(), new Set(trials));
  });
  for (const event of ["plotly_deselect", "plotly_doubleclick"]) {
    plot.on(event, () => plot.layout.dragmode === "select" && pick(plot, chosen(), null));
  }
}

const listing = { column: null, sign: 1, most: 20, picked: null };

// Numbers come first, then text, then empty cells, whichever way the column is sorted.
function compare(a, b) {
  const [x, y] = [a[listing.column], b[listing.column]];
  const kind = (cell) => (cell === null ? 2 : typeof cell === "number" ? 0 : 1);
  return kind(x) - kind(y) || listing.sign * (x < y ? -1 : x > y ? 1 : 0);
}

function heading(at) {
  const cell = element("th", "", element("button", table.header[at]));
  if (at === listing.column) cell.ariaSort = listing.sign > 0 ? "ascending" : "descending";
  cell.addEventListener("click", () => {
    listing.sign = at === listing.column ? -listing.sign : 1;
    listing.column = at;
    listTrials();
  });
  return cell;
}

function listTrials() {
  const section = document.getElementById("trials");
  const words = section.querySelector("input").value.toLowerCase();
  const matches = (row) => !words || row.some((x) => shown(x).toLowerCase().includes(words));
  const rows = table.rows.filter((row) => (listing.picked?.has(row[0]) ?? true) && matches(row));
  if (listing.column !== null) rows.sort(compare);
  const page = rows.slice(0, listing.most);
  const isUsed = (at) => at < 2 || at === listing.column || page.some((row) => row[at] !== null);
  const used = [...table.header.keys()].filter(isUsed);
  const cell = (x) => Object.assign(element("td", shown(x)), { title: x ?? "" });
  const body = page.map((row) => element("tr", "", ...used.map((at) => cell(row[at]))));
  const head = element("thead", "", element("tr", "", ...used.map(heading)));
  section.querySelector("table").replaceChildren(head, element("tbody", "", ...body));
  const which = listing.picked ? " picked in the parallel coordinates" : "";
  section.querySelector("p").textContent =
    `${body.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}${which}. ` +
    "Click a heading to sort.";
  document.getElementById("more").hidden = body.length === rows.length;
}

async function start() {
  if (table.rows.length) {
    listTrials();
    document.querySelector("#trials input").addEventListener("input", listTrials);
    document.getElementById("more").addEventListener("click", () => {
      listing.most += 200;
      listTrials();
    });
  }
  for (const [id, choices] of Object.entries(charts)) {
    await drawSection(id, choices).catch(reportError); // one chart's trouble spares the rest
    await new Promise((resolve) => setTimeout(resolve)); // the page stays responsive meanwhile
  }
  document.body.dataset.drawn = "yes";
}

start();
