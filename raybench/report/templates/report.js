"use strict";
// Text from the store enters the page through textContent alone.
const PAGE_ROWS = 30;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);

// One figure at a time, so that the answer can be read while the others are drawn.
async function drawVisible() {
  document.body.dataset.state = "drawing";
  for (const figure of all("figure")) {
    await new Promise((resolve) => setTimeout(resolve));
    if (figure.closest("[hidden]")) continue;
    const plot = figure.querySelector(".plot");
    if (plot.data) {
      Plotly.Plots.resize(plot);
      continue;
    }
    const { data, layout } = dataOf(figure);
    await Plotly.newPlot(plot, data, layout, { responsive: true, displayModeBar: false });
    figure.querySelector("button").onclick = () =>
      Plotly.downloadImage(plot, { format: "svg", filename: figure.dataset.name, width: plot.clientWidth, height: layout.height });
  }
  document.body.dataset.state = "ready";
}

function applySwitch(select) {
  for (const part of all(`[data-when="${select.dataset.switch}"]`)) part.hidden = part.dataset.index !== select.value;
}

function setUpTable(root) {
  const columns = dataOf(root);
  const spell = (column, value) =>
    value === null ? "" : column.decimals === null ? String(value) : value.toFixed(column.decimals);
  const cells = columns[0].values.map((_, row) => columns.map((column) => spell(column, column.values[row])));
  const lines = cells.map((row) => row.join(" ").toLowerCase());
  const kinds = columns.map((column) => (column.values.some((value) => typeof value === "number") ? "number" : ""));
  const filter = root.querySelector("input");
  const [previous, next] = all("[data-step]", root);
  const order = cells.map((_, row) => row);
  let start = 0;

  function show(from) {
    start = from;
    const words = filter.value.toLowerCase().split(/\s+/);
    const chosen = order.filter((row) => words.every((word) => lines[row].includes(word)));
    const page = chosen.slice(start, start + PAGE_ROWS);
    const body = root.querySelector("tbody");
    body.replaceChildren();
    for (const row of page) {
      const line = body.insertRow();
      cells[row].forEach((text, index) => Object.assign(line.insertCell(), { textContent: text, className: kinds[index] }));
    }
    root.querySelector("[role=status]").textContent =
      page.length ? `${start + 1} to ${start + page.length} of ${chosen.length.toLocaleString("en")}` : "No case matches";
    previous.disabled = start === 0;
    next.disabled = start + PAGE_ROWS >= chosen.length;
  }

  function sortBy({ values }, header) {
    const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
    for (const other of all("th", root)) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const isEmpty = (row) => values[row] === null || values[row] === "";
    order.sort((a, b) => isEmpty(a) - isEmpty(b) || sign * ((values[a] > values[b]) - (values[a] < values[b])));
    show(0);
  }

  const head = root.querySelector("thead").insertRow();
  columns.forEach((column, index) => {
    const header = head.appendChild(Object.assign(document.createElement("th"), { className: kinds[index] }));
    const button = header.appendChild(Object.assign(document.createElement("button"), { textContent: column.name }));
    button.onclick = () => sortBy(column, header);
  });
  filter.oninput = () => show(0);
  for (const button of [previous, next]) button.onclick = () => show(start + PAGE_ROWS * button.dataset.step);
  show(0);
}

for (const select of all("[data-switch]")) {
  applySwitch(select); // a browser may have restored an earlier choice
  select.onchange = () => {
    applySwitch(select);
    drawVisible();
  };
}
all("[data-table]").forEach(setUpTable);
drawVisible();
