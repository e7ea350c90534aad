"""Testing a back end with no model from the user."""
