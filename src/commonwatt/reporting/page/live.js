"use strict";

// A live page fetches its content again and replaces it in place. If that fails, it keeps its content and retries.
const isLive = "refreshS" in document.querySelector("main").dataset;
const RETRY_INTERVAL_S = 5;
const REQUEST_TIMEOUT_S = 60;
const SEARCH_DELAY_S = 0.3;
let loadedSearchText = "";
let refreshTimer = null;
let requestCount = 0;

function scheduleRefresh(delayS = document.querySelector("main").dataset.refreshS) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refreshPage, 1000 * delayS);
}

// Returns the new document, or null if the service does not answer with one.
async function fetchContent(query) {
  try {
    const url = `${location.origin}${location.pathname}?${new URLSearchParams(query)}`;
    const response = await fetch(url, { signal: AbortSignal.timeout(1000 * REQUEST_TIMEOUT_S) });
    const content = new DOMParser().parseFromString(await response.text(), "text/html");
    return response.ok && content.querySelector("main[data-refresh-s]") ? content : null;
  } catch {
    return null;
  }
}

async function refreshPage() {
  const requestIndex = ++requestCount;
  const [site, find] = ["site", "find"].map((name) => getView().get(name) ?? "");
  const content = await fetchContent({ site, find, content_only: true });
  if (requestIndex !== requestCount) return;
  document.body.classList.toggle("offline", !content);
  if (content) {
    replaceContent(content);
    loadedSearchText = find;
  }
  scheduleRefresh(content ? undefined : RETRY_INTERVAL_S);
}

// Keeps the open details, the zoom and the scroll positions.
function replaceContent(content) {
  const findAll = (selector) => [...document.querySelectorAll(selector)];
  const getScrollKey = (box) => getTableKey(box.firstElementChild);
  const openSummaries = findAll("details[open] > summary").map((summary) => summary.textContent);
  const offsets = new Map(findAll(".scroll").map((box) => [getScrollKey(box), [box.scrollLeft, box.scrollTop]]));
  const pageOffset = [scrollX, scrollY];
  rememberZoomRanges();
  releasePlots(document);
  for (const selector of ["header", "nav .links", "#offline-note", "main"]) {
    document.querySelector(selector).replaceWith(content.querySelector(selector));
  }
  activateBlocks(document.querySelector("main"));
  renderChoice();
  for (const summary of findAll("summary")) summary.parentElement.open = openSummaries.includes(summary.textContent);
  for (const box of findAll(".scroll")) box.scrollTo(...(offsets.get(getScrollKey(box)) ?? [0, 0]));
  scrollTo(...pageOffset);
}

function startRefreshing() {
  const searchInput = document.querySelector("nav input");
  let searchTimer = null;
  searchInput.value = getView().get("find") ?? "";
  searchInput.addEventListener("input", () => {
    clearTimeout(searchTimer);
    updateView({ find: searchInput.value.trim(), section: "sites" }, "replaceState");
    searchTimer = setTimeout(showView, 1000 * SEARCH_DELAY_S);
  });
  addEventListener("hashchange", () => (searchInput.value = getView().get("find") ?? ""));
  document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
  scheduleRefresh();
}
