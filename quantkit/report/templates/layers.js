// Shows the layer that is chosen in the graph. Needs tables.js and charts.js.
"use strict";

const graph = document.querySelector(".graph");
const dots = graph.querySelectorAll("input");
const panel = document.querySelector("#layer");
const details = JSON.parse(document.querySelector("#layer-details").textContent);

const note = (...children) => element("p", { className: "note" }, ...children);
const nameOf = (index) => dots[index].nextElementSibling.textContent;

function layerLink(index) {
  return element("button", { className: "link", name: "layer", value: index }, nameOf(index));
}

// The figures are those of the layer's row in the table of all layers.
function figures(index) {
  const row = document.querySelector(`#all-layers button[value="${index}"]`)?.closest("tr");
  if (!row) return [];
  const headers = row.closest("table").rows[0].cells;
  const pairs = [...row.cells].map((cell, column) => [
    element("dt", {}, headers[column].textContent),
    element("dd", {}, cell.textContent),
  ]);
  return [element("dl", {}, ...pairs.slice(1).map((pair) => element("div", {}, ...pair)))];
}

function charts({ histogram, channels }) {
  if (!histogram) return [note("The report holds no values for this layer.")];
  const width = panel.clientWidth;
  const [low, high] = histogram.range.map(shortNumber);
  const facts = [`Tensor ${histogram.tensor}. Its scale covers ${low} to ${high} (blue); red is clipped.`];
  if (channels?.count > 1) facts.push(`Channel ${channels.widest} of ${channels.count} is the widest.`);
  if (channels?.count > channels?.lows.length) facts.push("A bar covers channels of a similar width.");
  return [
    ...(channels?.count > 1 ? [channelChart(width, histogram, channels)] : []),
    histogramChart(width, histogram),
    note(facts.join(" ")),
  ];
}

function show(index) {
  const layer = details[index];
  graph.querySelector(".chosen")?.classList.remove("chosen");
  dots[index].parentElement.classList.add("chosen");
  panel.replaceChildren(
    element("h3", {}, nameOf(index)),
    ...layer.notes.map((text) => note(text)),
    ...(layer.upstream.length ? [note("Reads", ...layer.upstream.map(layerLink))] : []),
    ...charts(layer),
    ...figures(index),
  );
}

function choose(index) {
  dots[index].checked = true;
  graph.scrollTop = dots[index].offsetTop - graph.clientHeight / 2;
  show(index);
}

graph.addEventListener("change", (event) => show(event.target.value));
document.addEventListener("click", (event) => {
  const link = event.target.closest("button[name=layer]");
  if (!link) return;
  choose(link.value);
  dots[link.value].focus({ preventScroll: true });
  graph.parentElement.scrollIntoView({ block: "nearest" });
});

// The charts are drawn for the panel's width. It is 0 while a notebook hides the page.
let drawnWidth = 0;
new ResizeObserver(() => {
  if (panel.clientWidth === drawnWidth) return;
  drawnWidth = panel.clientWidth;
  if (drawnWidth) choose(graph.querySelector(":checked").value);
}).observe(graph);
