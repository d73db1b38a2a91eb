"""The bounds that keep any expression quick to compile and to evaluate."""

from typing import Final

MAX_LENGTH: Final = 200_000
MAX_NESTING: Final = 100

# A step is about one operator's work. Counting steps, not time, gives every replica the same answer.
MAX_STEPS: Final = 1_000_000
STEPS_PER_CHUNK: Final = 100
CHARACTERS_PER_STEP: Final = 4

# Levels of nesting summed along a chain of references, which must fit Python's stack of 1,000 frames.
MAX_DEPTH: Final = 600

MAX_PATTERN_LENGTH: Final = 10_000
MAX_PATTERN_GROUPS: Final = 100
MAX_PATTERN_MEMORY: Final = 1 << 20
CACHED_PATTERNS: Final = 128
