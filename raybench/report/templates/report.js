"use strict";
// Text from the store enters the page through textContent alone.
const PAGE_ROWS = 30;
const NARROW = 620;
const SAVED_WIDTH = 760;
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const natural = new Intl.Collator("en", { numeric: true }).compare;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);
// A plot that zooms by dragging would take the swipe that is meant to scroll the page.
const DRAG = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";

// What the reader chose is kept in the browser's history, which outlasts a reload and Back.
const chosen = history.state ?? {};
const remember = (choices) => history.replaceState(Object.assign(chosen, choices), "");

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
    await Plotly.newPlot(plot, drawn.data, { ...layout, dragmode: DRAG }, { displayModeBar: false });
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

function setUpSwitch(select) {
  const name = select.dataset.switch;
  const apply = () => {
    for (const part of all(`[data-when="${name}"]`)) part.hidden = part.dataset.index !== select.value;
  };
  // By its text, since a report that was written again may have other tasks.
  select.selectedIndex = Math.max(0, all("option", select).findIndex((option) => option.text === chosen[name]));
  apply();
  select.onchange = () => {
    remember({ [name]: select.selectedOptions[0].text });
    apply();
    drawVisible();
  };
}

class Unclear extends Error {}

// A test of a row for one word of the filter: a condition such as block_size=12, a whole number, or a piece of text.
function testFor(word, columns, cells) {
  const lower = (value) => String(value ?? "").toLowerCase();
  const equals = (index, wanted) => (row) => {
    const value = columns[index].values[row];
    if (index === 0) return lower(value).startsWith(wanted);
    if (typeof value === "number") return [value, Number(cells[row][index])].includes(Number(wanted));
    return [value, cells[row][index]].map(lower).includes(wanted);
  };
  if (!/[<>=]/.test(word)) {
    const isId = (row) => word.length >= 4 && equals(0, word)(row);
    const others = columns.map((_, index) => index).slice(1);
    if (!Number.isNaN(Number(word))) return (row) => isId(row) || others.some((index) => equals(index, word)(row));
    return (row) => isId(row) || others.some((index) => lower(columns[index].values[row]).includes(word));
  }
  const [, name, operator, written] = word.match(/^([^<>=!]+)(<=|>=|!=|==?|<|>)([^<>=]*)$/) ?? [];
  if (!name) throw new Unclear(`"${word}" is not understood. Write a column, one of = != < <= > >=, and a value.`);
  const index = columns.findIndex((column) => lower(column.name) === name.replace(/^case_id$/, "case"));
  if (index < 0) throw new Unclear(`There is no column "${name}". Choose from: ${columns.map((c) => c.name).join(", ")}.`);
  if (written === "") return () => true;
  const { values, unit } = columns[index];
  const wanted = unit && written.endsWith(unit) ? written.slice(0, -unit.length) : written;
  const isNumber = (value) => typeof value === "number";
  if (operator in ORDERS && !values.some(isNumber)) throw new Unclear(`${name} holds no numbers. Use = or !=.`);
  const needsNumber = operator in ORDERS || values.every((value) => value === null || isNumber(value));
  if (needsNumber && Number.isNaN(Number(wanted))) throw new Unclear(`${name} needs a number, and "${written}" is none.`);
  if (!(operator in ORDERS)) return (row) => equals(index, wanted)(row) !== (operator === "!=");
  // A range goes by the digits that are shown.
  return (row) => isNumber(values[row]) && ORDERS[operator](Number(cells[row][index]), Number(wanted));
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

  // The rows to list, and what to say if there are none.
  function filtered() {
    const words = filter.value.toLowerCase().replace(/\s*([<>=]|!=)\s*/g, "$1").split(/,?\s+|,(?=[\w.]+[<>=!])/);
    try {
      const tests = words.filter(Boolean).map((word) => testFor(word, columns, cells));
      const matching = order.filter((row) => tests.every((test) => test(row)));
      const isOfTask = (row) => !menu || everyTask.checked || !panels[row].length || panels[row].includes(Number(menu.value));
      const rows = matching.filter(isOfTask);
      if (rows.length || !matching.length) return { rows, whyNone: "No case matches" };
      const elsewhere = `Tick "All tasks" for the ${matching.length.toLocaleString("en")} elsewhere.`;
      return { rows, whyNone: `No case of ${menu.selectedOptions[0].text} matches. ${elsewhere}` };
    } catch (error) {
      if (error instanceof Unclear) return { rows: [], whyNone: error.message };
      throw error;
    }
  }

  function show(from) {
    start = from;
    const { rows, whyNone } = filtered();
    const page = rows.slice(start, start + PAGE_ROWS);
    const body = root.querySelector("tbody");
    body.replaceChildren();
    for (const row of page) {
      const line = body.insertRow();
      cells[row].forEach((text, index) => Object.assign(line.insertCell(), { textContent: text, className: kinds[index] }));
    }
    root.querySelector("[role=status]").textContent =
      page.length ? `${start + 1} to ${start + page.length} of ${rows.length.toLocaleString("en")}` : whyNone;
    previous.disabled = start === 0;
    next.disabled = start + PAGE_ROWS >= rows.length;
  }

  function sortBy({ name, values }, header, sign) {
    remember({ sorted: { name, sign } });
    for (const other of all("th", root)) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const isEmpty = (row) => values[row] === null || values[row] === "";
    const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : natural(a, b));
    order.sort((a, b) => isEmpty(a) - isEmpty(b) || sign * compare(values[a], values[b]));
  }

  const head = root.querySelector("thead").insertRow();
  columns.forEach((column, index) => {
    const header = head.appendChild(Object.assign(document.createElement("th"), { className: kinds[index] }));
    const textContent = column.name + (column.unit ? ` (${column.unit})` : "");
    header.appendChild(Object.assign(document.createElement("button"), { textContent })).onclick = () => {
      sortBy(column, header, header.getAttribute("aria-sort") === "descending" ? 1 : -1);
      show(0);
    };
    if (chosen.sorted?.name === column.name) sortBy(column, header, chosen.sorted.sign);
  });
  filter.value = chosen.filter ?? "";
  if (everyTask) everyTask.checked = chosen.everyTask ?? false;
  root.oninput = () => {
    remember({ filter: filter.value, everyTask: everyTask?.checked });
    show(0);
  };
  menu?.addEventListener("change", () => show(0));
  for (const button of [previous, next]) button.onclick = () => show(start + PAGE_ROWS * button.dataset.step);
  show(0);
}

// The controls have autocomplete off, so that only this script restores them.
all("[data-switch]").forEach(setUpSwitch);
all("[data-table]").forEach(setUpTable);
window.addEventListener("hashchange", () => remember({})); // a link to a section begins a new entry in the history
window.addEventListener("resize", drawVisible);
drawVisible();
