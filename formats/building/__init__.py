"""What every reader builds its function with. It imports no reader."""
