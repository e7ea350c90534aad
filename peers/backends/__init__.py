"""One file for each built-in peer. The worker runs these, so they import none of the compiler."""
