"""From observed values to scales and zero points."""
