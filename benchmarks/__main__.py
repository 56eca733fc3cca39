import argparse

from benchmarks import overhead, scale

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Celeriac beside its peers, or alone at scale."
    )
    parser.add_argument("--scale", action="store_true", help="measure Celeriac alone, on large work")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"some of {', '.join(overhead.SYSTEMS)}; with --scale, of {', '.join(scale.CASES)}",
    )
    given = parser.parse_args()
    if given.scale:
        scale.report(given.names or list(scale.CASES))
    else:
        overhead.compare(given.names or list(overhead.SYSTEMS))
