// Charts over time, drawn by uPlot. A chart's data is one of its attributes, so `patch` keeps it up to date.

import { h } from "./dom.js";
import { number, partOfMoment, percent, wait, words } from "./format.js";
import { card, toneOf } from "./widgets.js";

const HEIGHT = 170;
const DAY = 86400;
const COMPACT = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 });
const ROUND = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
);
const UNITS = {
  count: { read: number, mark: COMPACT.format, leastTop: 4, incrs: ROUND },
  rate: { read: percent, mark: percent, leastTop: 0, incrs: ROUND.map((value) => value / 10_000) },
  seconds: {
    read: wait,
    mark: (value) => value && wait(value),
    leastTop: 1,
    incrs: [
      0.25,
      0.5,
      1,
      2,
      5,
      10,
      20,
      60,
      120,
      300,
      600,
      1200,
      ...[2, 6, 12, 48, 240, 2400].map((n) => n * 3600),
    ],
  },
};
const DARK = matchMedia("(prefers-color-scheme: dark)");

/**
 * `points` are `step` seconds apart, and each has a `time`. Each of `series` has a `key` into them, a `label`, a
 * `tone`, and a `shape`: "bar", which are stacked, "area" or "line". `limit` is drawn as a dashed line.
 */
export function chart(title, points, series, { step, timeZone, unit = "count", limit }) {
  const times = points.map(({ time }) => time);
  const filled = series.map((one) => ({ ...one, values: points.map((point) => point[one.key] ?? null) }));
  const data = JSON.stringify({ title, times, series: filled, step, timeZone, unit, limit });
  return card(title, null, h("time-chart", { data, tabindex: 0, role: "group", "aria-label": title }));
}

/** Accepted recipients as a line, over what became of the attempts. */
export const OUTCOMES = ["delivered", "deferred", "failed", "accepted"].map((key) => ({
  key,
  label: words(key),
  tone: toneOf(key),
  shape: key === "accepted" ? "line" : "bar",
}));

class TimeChart extends HTMLElement {
  static observedAttributes = ["data"];
  ownsChildren = true;
  #plot;
  #data;
  #chosen = null; // The point under the pointer, or the one that the arrow keys have reached.
  #reading = h("p.legend");
  #sizes = new ResizeObserver(() => this.#draw());
  #redraw = () => this.#draw();

  connectedCallback() {
    this.#sizes.observe(this);
    DARK.addEventListener("change", this.#redraw);
    this.onkeydown = (event) => this.#move(event);
    // Only someone who is stepping through the points wants each of them read aloud.
    this.onfocus = () => (this.#reading.ariaLive = "polite");
    this.onblur = () => {
      this.#reading.ariaLive = null;
      this.#choose(null);
    };
  }

  disconnectedCallback() {
    this.#sizes.disconnect();
    DARK.removeEventListener("change", this.#redraw);
    this.#plot?.destroy();
    this.#plot = undefined;
  }

  attributeChangedCallback() {
    if (this.#plot) this.#draw();
  }

  #draw() {
    const chosen = this.#chosen;
    this.#data = JSON.parse(this.getAttribute("data"));
    const { times, series, step, timeZone, unit, limit } = this.#data;
    const { mark, leastTop, incrs } = UNITS[unit];
    const axis = { stroke: colour("--quiet"), font: "11px system-ui", ticks: { show: false } };
    const drawn = stacked(series);
    if (limit) drawn.push({ tone: "bad", shape: "limit", values: times.map(() => limit) });
    const options = {
      width: this.clientWidth,
      height: HEIGHT,
      padding: [8, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      tzDate: timeZone && ((time) => uPlot.tzDate(new Date(time * 1000), timeZone)),
      scales: {
        x: { range: [times[0] - step / 2, times.at(-1) + step / 2] },
        y: { range: (_, low, high) => [0, Math.max(high, leastTop) * 1.1] },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 70,
          grid: { show: false },
          incrs: [
            300,
            900,
            1800,
            3600,
            10800,
            21600,
            43200,
            ...[1, 2, 7, 14, 30, 60, 180, 365, 3650].map((n) => n * DAY),
          ].filter((seconds) => seconds >= step),
          values: (_, marks, index, space, apart) => marks.map((time) => timeMark(time, apart, timeZone)),
        },
        {
          ...axis,
          size: 56,
          incrs,
          grid: { stroke: colour("--line"), width: 1 },
          values: (_, marks) => marks.map((value) => mark(value)),
        },
      ],
      series: [{}, ...drawn.map(styleOf)],
      hooks: { setCursor: [({ cursor }) => this.#read(cursor.idx)] },
    };
    this.#plot?.destroy();
    if (!this.#reading.isConnected) this.append(this.#reading);
    this.#plot = new uPlot(options, [times, ...drawn.map(({ values }) => values)], this);
    queueMicrotask(() => this.#choose(chosen)); // uPlot lays itself out in a microtask.
  }

  #move(event) {
    const last = this.#data.times.length - 1;
    const from = this.#chosen ?? last;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    this.#choose(Math.min(Math.max(to, 0), last));
  }

  #choose(index) {
    const time = this.#data?.times[index];
    this.#plot?.setCursor({ left: time === undefined ? -10 : this.#plot.valToPos(time, "x"), top: 0 });
  }

  /** The legend gives the values of the chosen point, or else of the last that has any. */
  #read(index) {
    const { times, series, step, timeZone, unit, limit } = this.#data;
    const { read } = UNITS[unit];
    const at =
      index ??
      Math.max(
        0,
        series[0].values.findLastIndex((value) => value !== null),
      );
    const style = {
      dateStyle: step > 60 ? "medium" : undefined,
      timeStyle: step < DAY ? "short" : undefined,
    };
    this.#chosen = index;
    this.#reading.replaceChildren(
      h("time", partOfMoment(times[at], style, timeZone), " ", timeZone),
      ...series.map(({ label, tone, shape, values }) =>
        h(`span.${tone}.${shape}`, label, " ", h("strong", read(values[at]))),
      ),
      limit ? h("span.bad.limit", `Limit ${read(limit)}`) : "",
    );
  }
}
customElements.define("time-chart", TimeChart);

/** Each bar gets the height of those below it too, and is drawn before them. */
function stacked(series) {
  const bars = [];
  for (const bar of series.filter(({ shape }) => shape === "bar"))
    bars.unshift({ ...bar, values: bar.values.map((value, index) => value + (bars[0]?.values[index] ?? 0)) });
  return [...bars, ...series.filter(({ shape }) => shape !== "bar")];
}

function styleOf({ tone, shape, values }) {
  const paint = colour("--paint", tone);
  const plain = { stroke: paint, width: 1.5, points: { show: false } };
  if (shape === "bar")
    return { ...plain, width: 0, fill: paint, paths: uPlot.paths.bars({ size: [0.72, 48] }) };
  if (shape === "area") return { ...plain, fill: paint.replace(")", ", 0.16)") };
  if (shape === "limit") return { ...plain, width: 1, dash: [5, 4] };
  // No line reaches a point that has gaps on both sides.
  const alone = values.flatMap((_, at) => (values[at - 1] == null && values[at + 1] == null ? [at] : []));
  return { ...plain, points: { show: false, filter: () => alone, fill: paint, size: 5 } };
}

function timeMark(time, apart, timeZone) {
  const style =
    apart < DAY
      ? { hour: "numeric", minute: "2-digit" }
      : { month: "short", ...(apart < 28 * DAY ? { day: "numeric" } : { year: "numeric" }) };
  return partOfMoment(time, style, timeZone);
}

/** A canvas knows neither variables nor light-dark(), so an element works the colour out. */
function colour(variable, tone = "plain") {
  const probe = document.body.appendChild(h(`span.${tone}`));
  probe.style.color = `var(${variable})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}
