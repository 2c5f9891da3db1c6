"use strict";

// The address's fragment holds the view, such as `#site=bakery&section=data`, so that it can be reloaded and shared.
const getView = () => new URLSearchParams(location.hash.slice(1));
const getPicker = () => document.getElementById("picker");
// By table, the sorted column's title and direction. It is kept in `history.state`, which survives a reload.
const sortOrders = history.state ?? {};
let renderedChoice = null;

// Removes the parameters whose new value is empty.
function updateView(changes, method = "pushState") {
  const entries = Object.entries({ ...Object.fromEntries(getView()), ...changes });
  history[method](sortOrders, "", `#${new URLSearchParams(entries.filter(([, value]) => value))}`);
}

// Returns whether the picker has the site in the address, or the address names none.
function renderChoice() {
  const picker = getPicker();
  const site = getView().get("site");
  if (!picker) return site === null;
  const select = picker.querySelector("select");
  const index = [...select.options].findIndex((option) => option.value === site);
  const isKnown = site === null || index >= 0;
  select.selectedIndex = Math.max(index, 0);
  picker.querySelector(".unknown-choice").hidden = isKnown;
  const choice = picker.querySelectorAll(":scope > template")[select.selectedIndex];
  if (choice !== renderedChoice) {
    const container = picker.querySelector(".blocks");
    releasePlots(container);
    container.replaceChildren(choice.content.cloneNode(true));
    activateBlocks(container);
    renderedChoice = choice;
  }
  return isKnown;
}

function activateBlocks(parent) {
  observePlots(parent);
  parent.querySelectorAll("table").forEach(sortTable);
}

async function showView() {
  const hasChoice = renderChoice();
  if (isLive && (!hasChoice || (getView().get("find") ?? "") !== loadedSearchText)) await refreshPage();
  const view = getView();
  const target = view.has("section") ? document.getElementById(view.get("section")) : view.has("site") && getPicker();
  if (target) target.scrollIntoView();
}

const getHeaders = (table) => [...table.tHead.rows[0].cells];
const getTableKey = (table) => getHeaders(table).map((header) => header.textContent).join("|");

function sortTable(table) {
  const [title, direction] = sortOrders[getTableKey(table)] ?? [];
  for (const header of getHeaders(table)) header.ariaSort = header.textContent === title ? direction : null;
  const header = table.querySelector("th[aria-sort]");
  if (!header) return;
  const sign = direction === "ascending" ? 1 : -1;
  const rows = [...table.tBodies[0].rows];
  const getCell = (row) => row.cells[header.cellIndex];
  const getText = (row) => getCell(row).textContent;
  const isNumeric = header.matches(".number") || rows.some((row) => getCell(row).dataset.sort);
  const getNumber = (row) => parseFloat(getCell(row).dataset.sort ?? getText(row).replace(/[,<>]/g, ""));
  // Missing numbers sort last in both directions.
  const compareRows = isNumeric
    ? (a, b) => isNaN(getNumber(a)) - isNaN(getNumber(b)) || sign * (getNumber(a) - getNumber(b)) || 0
    : (a, b) => sign * getText(a).localeCompare(getText(b), undefined, { numeric: true });
  table.tBodies[0].append(...rows.sort(compareRows));
}

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches("th button")) {
    const table = target.closest("table");
    const direction = target.parentElement.ariaSort === "ascending" ? "descending" : "ascending";
    sortOrders[getTableKey(table)] = [target.textContent, direction];
    history.replaceState(sortOrders, "");
    sortTable(table);
  } else if (target.matches("a[href^='#']") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    updateView({ section: "", ...Object.fromEntries(new URLSearchParams(target.hash.slice(1))) });
    showView();
  }
});
document.addEventListener("change", ({ target }) => {
  if (!target.matches("#picker select")) return;
  updateView({ site: target.value, section: "" });
  renderChoice();
});
addEventListener("hashchange", showView);

activateBlocks(document.querySelector("main"));
if (isLive) startRefreshing();
showView();
