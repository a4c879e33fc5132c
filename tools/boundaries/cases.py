"""Every boundary case, by name."""

from tools.boundaries import arithmetic, data_movement, layers, sampling, structures

CASES = arithmetic.CASES | data_movement.CASES | layers.CASES | sampling.CASES | structures.CASES
