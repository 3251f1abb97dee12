"use strict";
// Text from the store enters the page through textContent alone.
const PAGE_ROWS = 30;
const NARROW = 620;
const SAVED_WIDTH = 760;
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const natural = new Intl.Collator("en", { numeric: true }).compare;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);

// On a narrow screen a legend goes below its plot, and a figure that its labels would crush scrolls sideways.
function fitted({ data, layout }, width) {
  if (width >= NARROW) return { ...layout, width };
  if (!layout.showlegend) {
    const labels = Math.max(0, ...(layout.yaxis.ticktext ?? []).map((label) => label.length));
    return { ...layout, width: Math.max(width, 80 + 230 * (layout.grid?.columns ?? 1) + 7 * labels) };
  }
  const entries = data.filter((trace) => trace.showlegend !== false).length + (layout.shapes ? 3 : 0);
  const [plotHeight, axisHeight] = [Math.min(layout.height - 100, 280), 60];
  const margin = { ...layout.margin, b: axisHeight + 22 * entries + 10 };
  const legend = { ...layout.legend, x: 0, y: -axisHeight / plotHeight, yanchor: "top", maxheight: margin.b };
  return { ...layout, width, legend, margin, height: margin.t + plotHeight + margin.b };
}

// One figure at a time, so that the answer can be read while the others are drawn.
let drawing = 0;
async function drawVisible() {
  const turn = ++drawing;
  document.body.dataset.state = "drawing";
  for (const figure of all("figure")) {
    await new Promise((resolve) => setTimeout(resolve));
    if (turn !== drawing) return;
    const plot = figure.querySelector(".plot");
    if (figure.closest("[hidden]") || plot.drawnAt === plot.clientWidth) continue;
    const width = (plot.drawnAt = plot.clientWidth);
    const drawn = dataOf(figure);
    const layout = fitted(drawn, width);
    plot.style.height = `${layout.height}px`;
    await Plotly.newPlot(plot, drawn.data, layout, { displayModeBar: false });
    figure.querySelector("button").onclick = () =>
      Plotly.downloadImage(dataOf(figure), {
        format: "svg",
        filename: figure.dataset.name,
        width: Math.max(layout.width, SAVED_WIDTH),
        height: dataOf(figure).layout.height,
      });
  }
  if (turn === drawing) document.body.dataset.state = "ready";
}

function applySwitch(select) {
  for (const part of all(`[data-when="${select.dataset.switch}"]`)) part.hidden = part.dataset.index !== select.value;
}

// A test of a row for one word of the filter: a condition such as block_size=12, a whole number, or a piece of text.
function testFor(word, columns, cells) {
  const lower = (value) => String(value ?? "").toLowerCase();
  const equals = (index, wanted) => (row) => {
    const value = columns[index].values[row];
    if (index === 0) return lower(value).startsWith(wanted);
    if (typeof value === "number") return [value, Number(cells[row][index])].includes(Number(wanted));
    return [value, cells[row][index]].map(lower).includes(wanted);
  };
  const [, name, operator, wanted] = word.match(/^([^<>=!]+)(<=|>=|!=|==?|<|>)(.*)$/) ?? [];
  const index = columns.findIndex((column) => lower(column.name) === name?.replace(/^case_id$/, "case"));
  if (index >= 0) {
    const { values } = columns[index];
    if (wanted === "") return () => true;
    if (operator in ORDERS) return (row) => values[row] !== null && ORDERS[operator](values[row], Number(wanted));
    return (row) => equals(index, wanted)(row) !== (operator === "!=");
  }
  const isId = (row) => word.length >= 4 && equals(0, word)(row);
  const others = columns.map((_, index) => index).slice(1);
  if (!Number.isNaN(Number(word))) return (row) => isId(row) || others.some((index) => equals(index, word)(row));
  return (row) => isId(row) || others.some((index) => lower(columns[index].values[row]).includes(word));
}

function setUpTable(root) {
  const { columns, panels } = dataOf(root);
  const spell = (column, value) =>
    value === null ? "" : column.decimals === null ? String(value) : value.toFixed(column.decimals);
  const cells = panels.map((_, row) => columns.map((column) => spell(column, (column.shown ?? column.values)[row])));
  const menu = document.querySelector("[data-switch=panel]");
  const everyTask = root.querySelector("[type=checkbox]");
  const kinds = columns.map((column) => (column.values.some((value) => typeof value === "number") ? "number" : ""));
  const filter = root.querySelector("[type=search]");
  const [previous, next] = all("[data-step]", root);
  const order = cells.map((_, row) => row);
  let start = 0;

  function show(from) {
    start = from;
    const words = filter.value.toLowerCase().replace(/\s*([<>=!]+)\s*/g, "$1").split(/,?\s+/).filter(Boolean);
    const tests = words.map((word) => testFor(word, columns, cells));
    const matching = order.filter((row) => tests.every((test) => test(row)));
    const isOfTask = (row) => !menu || everyTask.checked || !panels[row].length || panels[row].includes(Number(menu.value));
    // What matches only under another task, as an id may, is shown rather than hidden.
    const chosen = matching.some(isOfTask) ? matching.filter(isOfTask) : matching;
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
    const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : natural(a, b));
    order.sort((a, b) => isEmpty(a) - isEmpty(b) || sign * compare(values[a], values[b]));
    show(0);
  }

  const head = root.querySelector("thead").insertRow();
  columns.forEach((column, index) => {
    const header = head.appendChild(Object.assign(document.createElement("th"), { className: kinds[index] }));
    const button = header.appendChild(Object.assign(document.createElement("button"), { textContent: column.name }));
    button.onclick = () => sortBy(column, header);
  });
  filter.oninput = () => show(0);
  for (const control of [menu, everyTask]) control?.addEventListener("change", () => show(0));
  for (const button of [previous, next]) button.onclick = () => show(start + PAGE_ROWS * button.dataset.step);
  show(0);
}

// The controls have autocomplete off, so after Back they start as the page does.
for (const select of all("[data-switch]")) {
  select.onchange = () => {
    applySwitch(select);
    drawVisible();
  };
}
all("[data-table]").forEach(setUpTable);
window.addEventListener("resize", drawVisible);
drawVisible();
