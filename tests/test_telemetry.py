"""onnxruntime is loaded with its telemetry off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# It stands in for the package, so nothing can be sent whatever the outcome.
STAND_IN = "import os\nprint(os.environ['ORT_DISABLE_TELEMETRY'], flush=True)\nos._exit(0)\n"
CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import onnxruntime'])"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import qopt, onnxruntime"],
        ["-c", f"import qopt; {CHILD}"],
        [ROOT / "benchmarks" / "runtime.py"],
        [
            "-c",
            f"__import__('runpy').run_path({str(ROOT / 'examples/run_unfused.py')!r})['run'](0, 0)",
        ],
    ],
)
def test_the_switch_is_set_first(arguments, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0", "PYTHONPATH": path}
    assert subprocess.check_output([sys.executable, *arguments], env=environment).strip() == b"1"


def test_no_benchmark_loads_it_before_the_switch():
    scripts = list((ROOT / "benchmarks").glob("*.py"))
    starts = ("\nimport onnxruntime", "\nfrom onnxruntime")
    assert scripts
    assert [x.name for x in scripts if any(start in x.read_text() for start in starts)] == []
