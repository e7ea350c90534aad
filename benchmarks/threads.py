"""Time two threads against one."""

import argparse
from functools import partial

import models
import numpy as np
from timing import in_turns

import qopt


def threads(rounds: int) -> None:
    path = models.model("resnet50", "qdq")
    inputs = {"x": np.load(models.photographs("held-out"))["x"][:1]}
    lowered = qopt.lower(qopt.load(path))
    runs = [partial(qopt.Interpreter(lowered, "native", count).run, inputs) for count in (1, 2)]
    _, ratio = in_turns(runs, rounds)
    print(f"\nTwo threads are {1 / ratio:.2f}x as fast as one on resnet50.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="timed runs of each side")
    threads(parser.parse_args().rounds)
