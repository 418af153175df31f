"""The comparison's results as Markdown tables and as a chart."""

# By row, then by server, then by figure.
Results = dict[str, dict[str, dict[str, float]]]

LONE = "digit JSON, one connection"
# The least throughput that we accept, as a multiple of a peer's.
FLOORS = [
    ("digit JSON", "stock", 3),
    ("digit JSON", "Triton", 1.4),
    ("digit np_gzip", "stock", 4.5),
    ("digit gRPC", "stock", 1.5),
    ("digit gRPC", "Triton", 1.4),
    (LONE, "Triton", 1.4),
    ("photo JSON", "stock", 1.5),
    ("photo JSON", "Triton", 1.4),
    ("photo np_gzip", "stock", 2.5),
    ("photo gRPC", "stock", 7),
    ("photo gRPC", "Triton", 1.2),
    ("photo binary", "Triton", 1.2),
    ("text JSON", "stock", 1.5),
    ("text JSON", "Triton", 1.1),
]
LONE_P50_CEILING = 0.6
FRONTEND_MB = 100
_COLOURS = {
    "ours": "#0b6bcb",
    "before": "#7fb2e5",
    "Triton": "#d9822b",
    "stock": "#9aa0a6",
}


def ratios(results: Results) -> str:
    measured = {name for peers in results.values() for name in peers}
    names = [name for name in ("stock", "Triton", "before") if name in measured]
    lines = [f"| Row | Over {' | Over '.join(names)} |", "|---|" + "--:|" * len(names)]
    for row, peers in results.items():
        cells = [f"{peers[n]['rate ratio']:.2f}x" if n in peers else "-" for n in names]
        lines.append(f"| {row} | {' | '.join(cells)} |")
    return "\n".join(lines)


def details(results: Results) -> str:
    lines = [
        "| Row | Server | Requests/s | p50 ms | p99 ms | CPU ms each | Memory MB |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for row, peers in results.items():
        for name in filter(peers.__contains__, _COLOURS):
            cells = "{rate:.0f} | {p50:.2f} | {p99:.1f} | {cpu:.2f} | {memory:.0f}"
            title = row if name == "ours" else ""
            lines.append(f"| {title} | {name} | {cells.format(**peers[name])} |")
    return "\n".join(lines)


def floors(results: Results) -> str:
    missed = [
        f"{row} under {least}x {peer}"
        for row, peer, least in FLOORS
        if peer in results.get(row, {}) and results[row][peer]["rate ratio"] < least
    ]
    missed += [
        f"{row} takes over {FRONTEND_MB} MB for a further front end"
        for row, peers in results.items()
        if peers["ours"]["frontend"] > FRONTEND_MB
    ]
    if (lone := results.get(LONE)) and lone["stock"]["p50 ratio"] > LONE_P50_CEILING:
        missed.append(f"{LONE}: p50 at {lone['stock']['p50 ratio']:.2f}x stock's")
    return f"Floors missed: {', '.join(missed) or 'none of those measured'}"


def chart(results: Results) -> str:
    """A bar for each server, scaled to the fastest of its row."""
    shapes = ['<text x="10" y="22" font-weight="bold">Requests a second</text>']
    y = 40
    for row, peers in results.items():
        fastest = max(figures["rate"] for figures in peers.values())
        shapes.append(f'<text x="190" y="{y + 12}" text-anchor="end">{row}</text>')
        for name in filter(peers.__contains__, _COLOURS):
            rate = peers[name]["rate"]
            width = round(400 * rate / fastest)
            shapes += [
                f'<rect x="200" y="{y}" width="{width}" height="14" '
                f'fill="{_COLOURS[name]}"/>',
                f'<text x="{206 + width}" y="{y + 12}">{name} {rate:,.0f}</text>',
            ]
            y += 16
        y += 12
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
