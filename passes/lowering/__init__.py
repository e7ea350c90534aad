"""The patterns of `convert-torch-to-qint`."""
