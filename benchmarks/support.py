"""Stands for the package tests/support, so that the scripts here import it as the tests do."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "tests/support")]
