"""Draws docs/performance.svg from the peers' benchmark: python -m tests.bench.peers.chart RESULTS.json"""

import json
import sys
from pathlib import Path

from tests.bench.peers.run import PEERS

STYLE = "text{font:13px system-ui,sans-serif;fill:#1f2430}.ours{fill:#2563eb}.peer{fill:#b8c0cc}"
LEFT, WIDTH, ROW = 90, 400, 50


def bar(y, share, kind, words):
    return (
        f'<rect class="{kind}" x="{LEFT}" y="{y}" width="{share * WIDTH:.0f}" height="17" rx="2"/>'
        f'<text x="{LEFT + share * WIDTH + 8:.0f}" y="{y + 13}">{words}</text>'
    )


def chart(results):
    shapes = [
        '<text x="12" y="24" font-weight="600">CPU time beside the quickest agent framework</text>'
    ]
    for number, (workload, rows) in enumerate(results.items()):
        unit, y = next(iter(rows["multimodal_kit"])), 42 + number * ROW
        peer = min((name for name in PEERS if name in rows), key=lambda name: rows[name][unit])
        theirs, ours = rows[peer][unit], rows["multimodal_kit"][unit]
        shapes += [
            f'<text x="12" y="{y + 23}">{workload}</text>',
            bar(y, 1, "peer", f"{peer}, {theirs:,.1f} {unit}"),
            bar(
                y + 19,
                ours / theirs,
                "ours",
                f"multimodal_kit, {ours:,.1f} {unit} ({theirs / ours:.1f}x)",
            ),
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="690" height="{44 + len(results) * ROW}">'
    )
    ground = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, f"<style>{STYLE}</style>", ground, *shapes, "</svg>\n"])


if __name__ == "__main__":
    drawn = chart(json.loads(Path(sys.argv[1]).read_text()))
    (Path(__file__).parents[3] / "docs" / "performance.svg").write_text(drawn)
