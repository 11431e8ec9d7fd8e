"""Stand-ins for 0 and infinity, whose reciprocals and logarithms are finite in float32."""

TINY = 1e-30
HUGE = 1e30
