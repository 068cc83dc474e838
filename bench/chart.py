"""A bar for each case: the best peer's time over Tremula's."""

from xml.sax.saxutils import escape

LEFT, UNIT, ROW, LONGEST = 190, 150, 22, 3.0


def draw(ratios: dict[str, float]) -> str:
    height = ROW * len(ratios) + 34
    parts = [f'<rect width="700" height="{height}" fill="white"/>']
    for row, (name, ratio) in enumerate(ratios.items()):
        y, width = ROW * row + 8, UNIT * min(ratio, LONGEST)
        colour = "#2f7d6d" if ratio >= 1 else "#d0542c"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{y + 13}">{ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 4V{height - 24}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{height - 8}" text-anchor="middle">best peer</text>',
    ]
    style = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])
