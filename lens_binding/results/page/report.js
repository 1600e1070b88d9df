const LOOK = {
  layout: {
    font: { family: "system-ui, 'Segoe UI', Roboto, sans-serif", size: 13, color: "#1b2430" },
    colorway: ["#2563b0", "#c2412d", "#17693f", "#c98a12", "#7a4fb0", "#1597a5", "#98a2b0"],
    margin: { t: 30, r: 10, b: 45, l: 55 },
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    xaxis: { automargin: true, gridcolor: "#eceff3", zerolinecolor: "#c5ccd6" },
    yaxis: { automargin: true, gridcolor: "#eceff3", zerolinecolor: "#c5ccd6" },
  },
};

const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

const DRAW = {
  async plotly(box, spec) {
    const layout = { ...spec.layout, template: LOOK };
    const config = { responsive: true, displaylogo: false, toImageButtonOptions: { format: "svg" } };
    await Plotly.newPlot(box, { data: spec.data, frames: spec.frames, layout, config });
    if (spec.attention) linkAttention(box, spec.attention);
  },
  circuitsvis(box, spec) {
    spec.rows.forEach((props, row) => {
      const holder = box.appendChild(document.createElement("div"));
      holder.id = `${box.id}-${row}`;
      // This view writes its tokens into the page as markup.
      const tokens = spec.view === "ColoredTokens" ? props.tokens.map(escaped) : props.tokens;
      CircuitsVis.render(holder.id, CircuitsVis[spec.view], { ...props, tokens });
    });
  },
};

// Below a plot: the attention of the head that was clicked in it, or chosen from a list.
function linkAttention(box, { tokens, attention, attentionHeadNames: names }) {
  const [label, choice, view] = ["label", "select", "div"].map((tag) => document.createElement(tag));
  choice.append(...names.map((name) => new Option(name)));
  label.append("Attention of head ", choice);
  view.className = "chosen-head";
  box.after(label, view);
  choice.onchange = () => {
    const holder = document.createElement("div");
    holder.id = `${box.id}-head-${choice.selectedIndex}`;
    view.replaceChildren(holder);
    const props = { tokens, attention: attention[choice.selectedIndex] };
    CircuitsVis.render(holder.id, CircuitsVis.AttentionPattern, props);
  };
  box.on("plotly_click", ({ points: [point] }) => {
    if (!names.includes(point.customdata)) return;
    choice.value = point.customdata;
    choice.onchange();
  });
  choice.onchange();
}

async function unpack(bundle) {
  const bytes = Uint8Array.from(atob(bundle.textContent), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);
}

async function drawAll() {
  await Promise.all([...document.querySelectorAll("[data-bundle]")].map(unpack));
  for (const box of document.querySelectorAll(".figure")) {
    try {
      await DRAW[box.dataset.library](box, JSON.parse(box.firstChild.textContent));
    } catch (error) {
      box.textContent = `This figure could not be drawn: ${error}`;
    }
  }
  document.body.dataset.drawn = "true";
}

// In a notebook, grow the frame to fit.
if (window.frameElement) {
  const fit = () => (window.frameElement.style.height = `${document.body.offsetHeight}px`);
  new ResizeObserver(fit).observe(document.body);
}
drawAll();
