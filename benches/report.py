"""Shows the results of the side-by-side benchmark, as a Markdown table or as an SVG chart."""

from html import escape
from typing import Any

Json = dict[str, Any]
PHASES = ("decode", "prefill")
# Random weights guess nothing right, so a speed with guesses rests on this share.
ACCEPTANCE = 0.8
# What a row is compared with, where that is not llama.cpp.
OTHERS = {"is_speculation": "plain", "is_pinning": "all pinned"}


def ratio(phase: Json) -> float | None:
    return float(phase["ours"] / phase["other"]) if phase.get("other") else None


def is_short(phase: Json) -> bool:
    return bool(phase.get("goal") and phase.get("other") and phase["ours"] < phase["goal"] * phase["other"])


def outcome_of(row: Json, name: str) -> str:
    if not is_short(row[name]):
        return "met"
    enough = name == "decode" and row.get("enough_bandwidth")
    return "met by bandwidth alone" if enough and row["bandwidth"].get("CPU", 0) >= enough else "short"


def speed(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def cells(row: Json, name: str) -> list[str]:
    phase = row.get(name)
    if not phase:
        return [""] * 4
    times, goal = ratio(phase), phase.get("goal")
    verdict = f"{goal}×, {outcome_of(row, name)}" if goal and times else ""
    return [speed(phase["ours"]), speed(phase.get("other")), f"{times:.2f}×" if times else "", verdict]


def of_round(figures: Json, plain_tps: float) -> str:
    cost, goal = figures["cost"], figures["goal"]
    tokens = sum(ACCEPTANCE**right for right in range(figures["guesses"] + 1))
    projected = (
        f"with {ACCEPTANCE:.0%} of guesses right, that projects to {speed(plain_tps * tokens / cost)} tokens a second"
    )
    return f"a round costs {cost:.2f} plain steps ({'met' if cost <= goal else 'short'}: at most {goal}); {projected}"


def table(results: Json) -> str:
    heads = ["Work", "File", "Cores", "Decode", "Other", "Ratio", "Goal", "Prefill", "Other", "Ratio", "Goal"]
    lines, notes = [[*heads, "Share of bandwidth"], ["---"] * (len(heads) + 1)], []
    for row in results["rows"]:
        if not any(name in row for name in PHASES):
            outcome = f"not run, as {row['skipped']}" if "skipped" in row else f"failed: {row['failed']}"
            notes.append(f"{row['name']}: {outcome}")
            continue
        shares = ", ".join(f"{part} {share:.0%}" for part, share in row.get("bandwidth", {}).items())
        lines.append(
            [row["work"], row["file"], str(row["cores"]), *cells(row, "decode"), *cells(row, "prefill"), shares]
        )
        flags = dict.fromkeys(f"`{row[name]['flags']}`" for name in PHASES if "flags" in row.get(name, {}))
        notes += [f"{row['name']}: llama.cpp did best with {', and in prefill with '.join(flags)}"] if flags else []
        notes += [f"{row['name']}: {of_round(row['round'], row['decode']['ours'])}"] if "round" in row else []
        if disk := row.get("ours", {}).get("disk_bytes_per_token"):
            notes.append(f"{row['name']}: we read {disk / 1e6:.1f} MB from disk for each decoded token")
        if row.get("is_speculation"):
            notes.append(f"{row['name']}: {row['ours']['cpu_speedup']:.2f}× by CPU time")
        notes += [f"{row['name']}: failed: {row['failed']}"] if "failed" in row else []
        refused = [tried for tried in row.get("peer", []) if "failed" in tried]
        notes += [f"{row['name']}: llama.cpp failed with `{tried['flags']}`, {tried['failed']}" for tried in refused]
    rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines]
    legend = "In tokens a second. The other is llama.cpp, or for speculation and pinning our own speed without that."
    return "\n".join([results["machine"], legend, "", *rows, "", *(f"- {note}" for note in notes)]).rstrip()


def chart(results: Json) -> str:
    """A panel of bars for each phase. Colour repeats what the goal's mark shows, so nothing rests on it alone."""
    rows = [row for row in results["rows"] if any(row.get(name, {}).get("other") for name in PHASES)]
    left, panel, bar_room, top, pitch = 480, 290, 150, 84, 26
    width, bottom = left + 2 * panel, top + pitch * len(rows)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    parts = [
        f'<rect width="{width}" height="{bottom + 36}" fill="#fff"/>',
        text(12, 24, "PowerInfer's speed, as a multiple of llama.cpp's", 'font-size="16" font-weight="bold"'),
        text(12, 44, results["machine"], 'fill="#555"'),
        text(
            12,
            bottom + 24,
            "Dashes: equal speed. Black marks: goals. Orange: under its mark. In brackets: tokens a second.",
            'fill="#555"',
        ),
    ]
    for index, row in enumerate(rows):
        against = "".join(f" (against {other})" for key, other in OTHERS.items() if row.get(key))
        parts.append(text(left - 10, top + pitch * index + 17, row["work"] + against, 'text-anchor="end"'))
    phases = [row[name] for row in rows for name in PHASES if row.get(name)]
    scale = bar_room / max([1.0, *(max(ratio(phase) or 0, phase.get("goal") or 0) for phase in phases)])
    for column, name in enumerate(PHASES):
        x = left + column * panel
        parts.append(text(x, top - 10, name.capitalize(), 'font-weight="bold"'))
        for index, row in enumerate(rows):
            phase, y = row.get(name, {}), top + pitch * index
            if not (times := ratio(phase)):
                continue
            colour, goal = "#e08a1e" if is_short(phase) else "#2f6fb3", phase.get("goal") or 0
            parts.append(f'<rect x="{x}" y="{y + 5}" width="{scale * times:.1f}" height="16" fill="{colour}"/>')
            parts += [f'<path d="M{x + scale * goal:.1f} {y + 2}v22" stroke="#000" stroke-width="2"/>'] if goal else []
            label = f"{times:.2f}× ({speed(phase['ours'])} / {speed(phase['other'])})"
            parts.append(text(x + scale * max(times, goal, 1) + 6, y + 17, label))
        parts.append(f'<path d="M{x + scale:.1f} {top}V{bottom}" stroke="#999" stroke-dasharray="3"/>')
    font = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 36}" {font} role="img">'
    return "\n".join([opening, "<title>PowerInfer beside llama.cpp</title>", *parts, "</svg>\n"])
