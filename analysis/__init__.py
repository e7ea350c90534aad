"""What the checks share: layers, their judgement, and inputs for them."""
