"""The values of `Animal.dropped`. Stored datasets hold these strings, so they must not change."""

# The label does not identify one neuron.
REPEATED_LABEL = "on several columns"
UNLABELLED = "unlabelled"
UNCERTAIN_LABEL = "marked as uncertain"
CLASS_LABEL = "a class, without its side or number"
UNKNOWN_LABEL = "not the name of a neuron"

# The trace is unusable.
CONSTANT_TRACE = "flat"
EMPTY_TRACE = "without any sample"

# The trace is usable, but the build's options exclude it.
NOT_OFFICIAL = "not one of the official neurons"
NOT_LISTED = "not on the list"
LOW_COVERAGE_PREFIX = "in fewer than"
NOT_CALIBRATED = "flat or absent during calibration"


def format_low_coverage(min_coverage: float) -> str:
    """Return the reason for a neuron that under `min_coverage` of the animals have."""
    return f"{LOW_COVERAGE_PREFIX} {min_coverage:.0%} of the animals"


def is_exclusion(reason: str) -> bool:
    """Return whether `reason` means that the build's options excluded a usable trace."""
    return reason.startswith((NOT_OFFICIAL, NOT_LISTED, LOW_COVERAGE_PREFIX, NOT_CALIBRATED))
