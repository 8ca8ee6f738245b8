"""The results as an SVG: a panel of bars for each row, each on a scale of its own."""

from xml.etree.ElementTree import Element, SubElement, tostring

from tp_engine.benchmarks.compare.results import OURS, Results, Row, spell
from tp_engine.user_files.replacing import FileKind

# In pixels.
WIDTH = 880
MARGIN = 16
BARS_LEFT = 230
BARS_WIDTH = 540
LINE = 20

LIMIT = "the hardware's limit"
STYLES = {OURS: {"fill": "#1f6feb"}, LIMIT: {"fill": "none", "stroke": "#57606a"}}
PEER_STYLE = {"fill": "#9aa4b0"}
NAMESPACE = "http://www.w3.org/2000/svg"
SVG = FileKind(
    "a chart that compare drew", f'<svg xmlns="{NAMESPACE}" font-family="sans-serif" width="{WIDTH}"'.encode()
)


def to_svg(results: Results) -> str:
    svg = Element("svg", {"xmlns": NAMESPACE, "font-family": "sans-serif"})
    background = draw(svg, "rect", width=WIDTH, fill="white")
    y = MARGIN + 12
    draw(svg, "text", results.title, x=MARGIN, y=y, font_size=15, font_weight="bold")
    for row in results.rows.values():
        y = _draw_panel(svg, row, y + 2 * LINE - 4)
    height = y + MARGIN
    background.set("height", str(height))
    svg.attrib |= {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
    return tostring(svg, encoding="unicode") + "\n"


def _draw_panel(svg: Element, row: Row, y: int) -> int:
    """Returns the y of its last line."""
    heading = f"{row.name}, {row.unit}"
    if row.lower_is_better:
        heading += " (lower is better)"
    draw(svg, "text", heading, x=MARGIN, y=y, font_size=13, font_weight="bold")
    bars = {column: cell.value for column, cell in row.cells.items()}
    if row.limit:
        bars[LIMIT] = row.limit
    scale = BARS_WIDTH / max((value for value in bars.values() if value), default=1)
    for column, value in bars.items():
        y += LINE
        length = round((value or 0) * scale, 1)
        style = STYLES.get(column, PEER_STYLE)
        draw(svg, "text", column, x=BARS_LEFT - 8, y=y, font_size=12, text_anchor="end")
        draw(svg, "rect", x=BARS_LEFT, y=y - 12, width=length, height=LINE - 5, **style)
        draw(svg, "text", spell(value), x=BARS_LEFT + length + 6, y=y, font_size=12)
    return y


def draw(svg: Element, tag: str, text: str = "", **attributes: object) -> Element:
    """Add an element to the chart. An underscore in an attribute's name stands for a hyphen."""
    element = SubElement(svg, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = "".join(letter if letter.isprintable() else " " for letter in text)
    return element
