import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_trains_outside_the_checkout_and_leaves_torchs_version_alone(llama, records, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(installed)
    assert "Requires-Dist: torch\n" in next(installed.glob("*.dist-info/METADATA")).read_text()

    job = f"import tunefork; tunefork.sft(model={str(llama)!r}, data={str(records)!r}); print(tunefork.__file__)"
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    done = subprocess.run([sys.executable, "-c", job], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(installed)), done.stderr
    assert list(tmp_path.glob("runs/*/model/adapter_model.safetensors"))
