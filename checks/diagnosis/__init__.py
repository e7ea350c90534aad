"""Why a layer is wrong, and the smallest layer that shows it."""
