"""The closing table."""

from scripts.benchmarks.harness import duration, header, row
from scripts.gpu.run import OURS

# Timed for scale, and not a peer: it computes something else.
BASELINE = "nn.Linear"


def print_summary(rows):
    print()
    header("job", "time (quality)", "peers", "lead over the fastest", BASELINE)
    for entry in rows:
        if OURS in entry.get("seconds", ()):
            _print_contest(entry)
    print()
    for entry in rows:
        if not entry["ok"] or entry["stage"] in ("machine", "tests", "integration"):
            detail = entry.get("note") or entry.get("errors") or entry.get("error", "")
            print(
                f"{'ok' if entry['ok'] else 'FAILED'}: {entry['stage']}, {entry['case']}: {detail}"
            )
        elif entry.get("errors"):
            print(f"left out of {entry['stage']}, {entry['case']}: {entry['errors']}")
    if checks := [entry["ok"] for entry in rows if entry["stage"] == "accuracy"]:
        print(f"{sum(checks)} of {len(checks)} checks against float64 passed")


def _print_contest(entry):
    seconds = entry["seconds"]

    def format_result(name):
        return f"{duration(seconds[name])} ({entry['quality'][name]:.4g})"

    peers = sorted(seconds.keys() - {OURS, BASELINE}, key=seconds.get)
    row(
        f"{entry['stage']} {entry['case']}".replace("torch.", ""),
        format_result(OURS),
        ", ".join(f"{peer} {format_result(peer)}" for peer in peers),
        f"{seconds[peers[0]] / seconds[OURS]:.2f}×" if peers else "",
        duration(seconds[BASELINE]) if BASELINE in seconds else "",
    )
