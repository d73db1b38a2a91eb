"""How long the keeper waits for what may hang."""

START_SECONDS = 60.0  # For each step of a start.
CLEANUP_SECONDS = 30.0  # For each step of a clean-up.
HURRIED_SECONDS = 1.0  # For any step, once the part is wanted gone or its folder is known to hang.
UNKILLABLE_SECONDS = 60.0
