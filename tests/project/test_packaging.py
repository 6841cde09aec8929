import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# No extra can be imported.
JOB = """import sys
sys.modules |= dict.fromkeys("PIL datasets gguf bitsandbytes math_verify mlflow tensorboard wandb".split())
import tunefork
run = tunefork.sft(model={model!r}, data={data!r})
tunefork.predict(run.path, data={data!r}, out="replies.jsonl", max_new_tokens=2)
tunefork.export(run, out="merged")
print(tunefork.__file__)
"""
SCRIPT = """import tunefork
tunefork.sft(model="m", data=[{"text": "a"}], lr=1e-4, targets="q_proj", callbacks=[print], loss=lambda x: -x)
tunefork.sft(model="m", data="d", lerning_rate=1e-4)
tunefork.dpo(model="m", data="d", batch_size="eight")
tunefork.export("run", out="o", format="onnx")
"""


def test_the_wheel_trains_outside_the_checkout_leaves_torchs_version_alone_and_has_types(llama, records, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(installed)
    assert "Requires-Dist: torch\n" in next(installed.glob("*.dist-info/METADATA")).read_text()

    job = JOB.format(model=str(llama), data=str(records))
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    done = subprocess.run([sys.executable, "-c", job], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(installed)), done.stderr
    assert list(tmp_path.glob("runs/*/model/adapter_model.safetensors"))
    assert len((tmp_path / "replies.jsonl").read_text().splitlines()) == 13
    assert (tmp_path / "merged" / "model.safetensors").exists()

    (tmp_path / "mine.py").write_text(SCRIPT)
    # Only tunefork's own types matter here, and torch's would take a minute to read.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n[mypy-tunefork]\nfollow_imports = silent\n")
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "mine.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert sorted({line.split(":")[1] for line in checked.stdout.splitlines() if ": error:" in line}) == [
        "3",
        "4",
        "5",
    ], checked.stdout
