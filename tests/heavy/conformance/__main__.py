"""Three searches for wrong answers. The exit code is 1 if any finds one."""

import argparse
import sys

from . import edge_search, node_tests, random_search

PARTS = {"nodes": node_tests, "edges": edge_search, "graphs": random_search}


def main():
    parser = argparse.ArgumentParser(prog="make conformance", description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run only this one")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--graphs", type=int, default=1000, help="how many random ones")
    parser.add_argument("--seed", type=int, default=0, help="that of the first graph")
    options = parser.parse_args()
    passed = []
    for name, part in PARTS.items():
        if options.part in (None, name):
            print(f"\n## {part.__doc__.splitlines()[0]}\n", flush=True)
            passed.append(part.run(options))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
