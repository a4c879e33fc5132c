"""Export random networks, and compare the unoptimized and optimized graphs with TensorFlow."""

from functools import partial

from tools.cases.random_networks import draw_network
from tools.cases.runner import create_parser, run_cases


def main() -> None:
    parser = create_parser("tools.fuzz_export", __doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    options = parser.parse_args()
    seeds = range(options.start, options.stop)
    run_cases({f"seed_{seed}": partial(draw_network, seed) for seed in seeds}, options)


if __name__ == "__main__":
    main()
