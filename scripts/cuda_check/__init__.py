"""scripts/check-cuda. It uses only the standard library, so that it can report whatever else is missing."""
