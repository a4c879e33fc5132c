"""Export the cases, and compare the unoptimized and optimized graphs with TensorFlow."""

from fnmatch import fnmatch

from tools.cases.catalog import CASE_TABLES
from tools.cases.runner import create_parser, run_cases


def main() -> None:
    parser = create_parser("tools.cases", __doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'layers/conv*'")
    options = parser.parse_args()
    cases = {
        f"{t}/{n}": build
        for t, table in CASE_TABLES.items()
        for n, build in table.supported_cases.items()
    }
    selected_names = [name for name in cases if any(fnmatch(name, p) for p in options.patterns)]
    if not selected_names:
        parser.error(f"no case matches. Names start with one of: {'/ '.join(CASE_TABLES)}/")
    run_cases({name: cases[name] for name in selected_names}, options)


if __name__ == "__main__":
    main()
