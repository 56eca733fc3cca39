import argparse

from benchmarks import features, jobs, overhead, scale  # noqa: F401  `features` adds cases.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Celeriac beside its peers, or alone."
    )
    parser.add_argument("--scale", action="store_true", help="measure Celeriac alone, on large work")
    parser.add_argument("--jobs", action="store_true", help="count the requests and tokens of whole jobs")
    parser.add_argument("--setting", choices=overhead.SETTINGS, default="one")
    parser.add_argument(
        "--ours", choices=overhead.OURS, default="ours", help="what the peers are set against"
    )
    parser.add_argument(
        "names",
        nargs="*",
        help=f"some of {', '.join(overhead.PEERS)}; with --scale, of {', '.join(scale.CASES)}",
    )
    given = parser.parse_args()
    if given.scale:
        scale.report(given.names or list(scale.CASES))
    elif given.jobs:
        jobs.report()
    else:
        overhead.compare(given.ours, given.names, given.setting)
