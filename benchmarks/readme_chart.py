"""Draws the README's chart of CPU speeds from the first table in docs/performance.md.

    python -m tp_engine.benchmarks.readme_chart

Run it in a checkout, after that table has changed. It measures nothing.
"""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, indent, tostring

from tp_engine.benchmarks.compare.chart import NAMESPACE, PEER_STYLE, STYLES, draw
from tp_engine.benchmarks.compare.results import OURS

DOCS = Path(__file__).resolve().parents[1] / "docs"
MODEL = "135M"
FORMATS = ("16 bits", "int8", "int4", "Q4_K_M")
WORKLOADS = {
    "single": "One stream",
    "prefill": "A prompt of 512 tokens",
    "prefill=1x3000/1": "A prompt of 3,000 tokens",
    "decode": "One stream after 4,097",
    "batch=16x96/32": "16 requests",
    "shared=16x512+16/32": "16 that share 512 tokens",
}
# A cell has our tokens a second, the ratio to the strongest peer, and a mark if that peer is OpenVINO.
CELL = re.compile(r"([\d,.]+), ([\d.]+)x( \(O\))?")

# In pixels. A peer's bar is always PEER_BAR long, so that ours shows the ratio.
WIDTH, HEIGHT, MARGIN = 940, 434, 16
LEFT, TOP, COLUMN, ROW = 190, 84, 160, 58
PEER_BAR, BAR_HEIGHT = 48, 19


def read_table(page: str) -> dict[str, list[str]]:
    """The cells of MODEL's rows by workload, with one cell for each of FORMATS."""
    table = page.split(f"| Model | Workload | {' | '.join(FORMATS)} |\n")[1].split("\n\n")[0]
    rows, model = {}, ""
    for line in table.splitlines():
        first, workload, *cells = (cell.replace("*", "").strip(" `") for cell in line.strip("|").split("|"))
        model = first or model
        if model == MODEL:
            rows[workload] = cells
    return rows


def draw_cell(svg: Element, cell: str, x: int, y: int) -> None:
    match = CELL.fullmatch(cell)
    if match is None:
        raise ValueError(f"Cannot read the cell {cell!r} of docs/performance.md.")
    speed, ratio, is_openvino = match.groups()
    length = round(PEER_BAR * float(ratio))
    draw(svg, "rect", x=x, y=y, width=length, height=BAR_HEIGHT, **STYLES[OURS])
    draw(svg, "text", speed, x=x + 6, y=y + 14, fill="white")
    draw(svg, "text", f"{ratio}x", x=x + length + 5, y=y + 14, font_weight="bold")
    y += BAR_HEIGHT + 2
    draw(svg, "rect", x=x, y=y, width=PEER_BAR, height=BAR_HEIGHT, **PEER_STYLE)
    draw(svg, "text", "OpenVINO" if is_openvino else "ik_llama.cpp", x=x + PEER_BAR + 5, y=y + 14)


def main() -> None:
    rows = read_table((DOCS / "performance.md").read_text())
    size = {"width": str(WIDTH), "height": str(HEIGHT), "viewBox": f"0 0 {WIDTH} {HEIGHT}"}
    svg = Element("svg", {"xmlns": NAMESPACE, "font-family": "sans-serif", "font-size": "12", **size})
    draw(svg, "rect", width=WIDTH, height=HEIGHT, fill="white")
    draw(svg, "text", f"SmolLM2-{MODEL} on 2 CPU cores", x=MARGIN, y=26, font_size=15, font_weight="bold")
    legend = "Blue is tp-engine, in tokens a second. Each pair is scaled to the strongest peer, in grey."
    draw(svg, "text", legend, x=MARGIN, y=46, fill="#57606a")
    for column, name in enumerate(FORMATS):
        draw(svg, "text", name, x=LEFT + column * COLUMN, y=TOP - 9, font_size=13, font_weight="bold")
    for row, (workload, label) in enumerate(WORKLOADS.items()):
        y = TOP + row * ROW
        draw(svg, "text", label, x=MARGIN, y=y + BAR_HEIGHT + 5, font_size=13)
        for column, cell in enumerate(rows[workload]):
            draw_cell(svg, cell, LEFT + column * COLUMN, y)
    indent(svg)
    (DOCS / "cpu-speeds.svg").write_text(tostring(svg, encoding="unicode") + "\n")


if __name__ == "__main__":
    main()
