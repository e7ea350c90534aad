"""Run cases in a process of their own, which an environment or an emulator can present another CPU.

`python -m backends NAME FILE` replaces the pickled cases in FILE with their results.
"""

import pickle
import sys
from pathlib import Path

from . import BACK_ENDS

name, file = sys.argv[1], Path(sys.argv[2])
file.write_bytes(pickle.dumps(BACK_ENDS[name].run_all(pickle.loads(file.read_bytes()))))
