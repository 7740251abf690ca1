"""Draws docs/gains.svg, the README's chart, from the measured figures in docs/gains.csv.

Each row has a job, mploader's speed as a multiple of another loader's, and that loader's name.
Every figure must also be in docs/performance.md, which says how it was measured.
"""

import csv
import statistics
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
BARS_WIDTH, TOP, ROW, LETTER = 300, 62, 30, 7.5  # in pixels
STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 } .gain { font-weight: 600 } .note { fill: #59636e }
.bar { fill: #4c8bf5 } .gap { stroke: #fff; stroke-width: 4 } .even { stroke: #1f2328 }
"""


def chart(rows: list[dict[str, str]]) -> str:
    gains = [float(row["gain"]) for row in rows]
    # One very large gain would flatten the others, so its bar is drawn broken.
    longest = max(1, *(gain for gain in gains if gain <= 2.5 * statistics.median(gains)))
    longest *= 1.15 if longest < max(gains) else 1
    left = round(26 + LETTER * max(len(row["job"]) for row in rows))
    width = left + BARS_WIDTH + round(64 + LETTER * max(len(row["beside"]) for row in rows))
    bottom, even = TOP + ROW * len(rows), left + BARS_WIDTH / longest
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 12}">',
        f"<style>{STYLE}</style>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text class="title" x="16" y="28">mploader\'s speed, as a multiple of another '
        "loader's on the same two cores</text>",
    ]
    for number, (row, gain) in enumerate(zip(rows, gains, strict=True)):
        y, length = TOP + ROW * number, BARS_WIDTH * min(gain / longest, 1)
        end = left + length
        parts += [
            f'<text x="{left - 10}" y="{y + 19}" text-anchor="end">',
            f"{escape(row['job'])}</text>",
            f'<rect class="bar" x="{left}" y="{y + 4}" width="{length:.0f}" height="20"/>',
            f'<text x="{max(end, even) + 8:.0f}" y="{y + 19}">',
            f'<tspan class="gain">{row["gain"]}x</tspan>',
            f'<tspan class="note">{escape(row["beside"])}</tspan></text>',
        ]
        if gain > longest:
            parts.append(f'<path class="gap" d="M{end - 18:.0f} {y + 2}l-8 24"/>')
    parts += [
        f'<path class="even" stroke-dasharray="3" d="M{even:.0f} {TOP - 4}V{bottom}"/>',
        f'<text class="note" x="{even:.0f}" y="{TOP - 9}" text-anchor="middle">1x</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


def from_figures() -> str:
    with open(DOCS / "gains.csv", newline="") as file:
        return chart(list(csv.DictReader(file)))


if __name__ == "__main__":
    (DOCS / "gains.svg").write_text(from_figures())
