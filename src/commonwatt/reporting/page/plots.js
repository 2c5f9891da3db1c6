"use strict";

const axisDefaults = {
  automargin: true,
  ticklabelstandoff: 4,
  gridcolor: "#eceff3",
  zerolinecolor: "#c6cdd6",
  title: { standoff: 8, font: { size: 12 } },
  separatethousands: true,
};
const template = {
  layout: {
    font: { family: "system-ui, sans-serif", size: 12, color: "#586475" },
    margin: { l: 8, r: 12, t: 12, b: 8 },
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1.02, yanchor: "bottom" },
    xaxis: axisDefaults,
    yaxis: axisDefaults,
    hoverlabel: { namelength: -1 },
  },
};
// plotly.js has no pinch zoom, and its drag would keep a touch screen from scrolling; `enableGestures` replaces it.
const isTouchScreen = matchMedia("(pointer: coarse)").matches;
const config = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: isTouchScreen ? false : "reset+autosize", // The two touches of a pinch would count as one.
  displayModeBar: isTouchScreen ? false : "hover",
  modeBarButtons: [["toImage", "pan2d", "zoom2d", "resetScale2d"]],
};
const MIN_DRAG_PX = 20;
// By plot title, the range of a zoomed x axis, to restore after a live page's update.
const zoomRanges = new Map();

// Inverts `_encode_time_deltas` in plots.py. The strings have no UTC offset, so plotly.js shows them unchanged.
function decodeTimeDeltas(deltas) {
  let seconds = 0;
  const advanceTime = (delta) => new Date(1000 * (seconds += delta)).toISOString().slice(0, 19);
  return deltas.flatMap(([delta, count]) => Array.from({ length: count }, () => advanceTime(delta)));
}

function drawPlot(plot) {
  visibilityObserver.unobserve(plot);
  if (plot.layout) return;
  const decodeValue = (_, value) => (value?.timeDeltas ? decodeTimeDeltas(value.timeDeltas) : value);
  const { data, layout } = JSON.parse(plot.dataset.figure, decodeValue);
  for (const axis of [layout.xaxis, layout.yaxis]) {
    if (axis.type === "linear" || axis.type === "log") axis.hoverformat = ",.4~r";
  }
  Plotly.newPlot(plot, data, { ...layout, template, dragmode: isTouchScreen ? false : "zoom" }, config);

  const resetButton = plot.parentElement.querySelector(".reset-zoom");
  resetButton.onclick = () => Plotly.relayout(plot, { "xaxis.autorange": true, "yaxis.autorange": true });
  plot.on("plotly_relayout", () => (resetButton.hidden = plot.layout.xaxis.autorange && plot.layout.yaxis.autorange));
  if (zoomRanges.has(plot.ariaLabel)) Plotly.relayout(plot, { "xaxis.range": zoomRanges.get(plot.ariaLabel) });
  zoomRanges.delete(plot.ariaLabel);
  if (isTouchScreen) enableGestures(plot);
}

// A horizontal drag zooms to the range that it covers, and a pinch scales the x axis. A vertical drag scrolls the page.
function enableGestures(plot) {
  const pointers = new Map();
  const selection = plot.parentElement.querySelector(".selection");
  let isPinch = false;
  const getAxis = () => plot._fullLayout.xaxis;
  const getOffsetPx = (event) => event.clientX - plot.querySelector(".nsewdrag").getBoundingClientRect().left;
  const setRange = (values) => Plotly.relayout(plot, { "xaxis.range": values.map((value) => getAxis().l2r(value)) });

  plot.addEventListener("pointerdown", (event) => {
    if (!event.target.matches(".nsewdrag")) return;
    if (event.isPrimary) pointers.clear();
    const offsetPx = getOffsetPx(event);
    pointers.set(event.pointerId, { startPx: offsetPx, offsetPx });
    for (const pointer of pointers.values()) pointer.value = getAxis().p2l(pointer.offsetPx);
    isPinch = pointers.size > 1;
    selection.hidden = true;
  });
  plot.addEventListener("pointermove", (event) => {
    const pointer = pointers.get(event.pointerId);
    if (!pointer) return;
    pointer.offsetPx = getOffsetPx(event);
    const [first, second] = pointers.values();
    if (second) {
      // Each finger keeps the axis value that it first touched.
      const valuePerPx = (second.value - first.value) / (second.offsetPx - first.offsetPx);
      if (!(valuePerPx > 0 && isFinite(valuePerPx))) return;
      setRange([0, getAxis()._length].map((offsetPx) => first.value + (offsetPx - first.offsetPx) * valuePerPx));
    } else if (!isPinch) {
      const widthPx = Math.abs(pointer.offsetPx - pointer.startPx);
      const leftPx = plot.offsetLeft + getAxis()._offset + Math.min(pointer.offsetPx, pointer.startPx);
      selection.style.cssText = `left:${leftPx}px;width:${widthPx}px;top:${plot.offsetTop}px;height:${plot.offsetHeight}px`;
      selection.hidden = widthPx < MIN_DRAG_PX;
    }
  });
  const endGesture = (event) => {
    const pointer = pointers.get(event.pointerId);
    if (pointer && !selection.hidden && event.type !== "pointercancel") {
      setRange([pointer.startPx, pointer.offsetPx].sort((a, b) => a - b).map((offsetPx) => getAxis().p2l(offsetPx)));
    }
    pointers.delete(event.pointerId);
    selection.hidden = true;
  };
  for (const type of ["pointerup", "pointerleave", "pointercancel"]) plot.addEventListener(type, endGesture);
}

// A plot is drawn only when it approaches the viewport, so that a long page loads quickly.
const visibilityObserver = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => drawPlot(entry.target)),
  { rootMargin: "200px" },
);
const findPlots = (parent) => parent.querySelectorAll(".plot");
const observePlots = (parent) => findPlots(parent).forEach((plot) => visibilityObserver.observe(plot));

function releasePlots(parent) {
  for (const plot of findPlots(parent)) {
    visibilityObserver.unobserve(plot);
    Plotly.purge(plot);
  }
}

function rememberZoomRanges() {
  for (const { layout, ariaLabel } of findPlots(document)) {
    if (layout && !layout.xaxis.autorange) zoomRanges.set(ariaLabel, layout.xaxis.range);
  }
}

addEventListener("beforeprint", () => findPlots(document).forEach(drawPlot));
