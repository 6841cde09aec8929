import json
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import tunefork
from tunefork._audit.report import audit_paths
from tunefork._commands.audit import print_audit
from tunefork._core.errors import RefusedError

PACKAGE = Path(tunefork.__file__).parent


@pytest.fixture
def audit(tmp_path):
    def run(source):
        (tmp_path / "code.py").write_text(source, encoding="utf-8")
        report = audit_paths([tmp_path / "code.py"])
        assert report["unreadable"] == []
        return report

    return run


@pytest.fixture
def audit_cells(tmp_path):
    """The cells follow one of prose, so the first is cell 2."""

    def run(*sources):
        cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
        notebook = {"cells": [{"cell_type": "markdown", "source": "x.cuda()"}, *cells]}
        (tmp_path / "book.ipynb").write_text(json.dumps(notebook))
        return audit_paths([tmp_path])

    return run


def found(report, *keys):
    return [tuple(finding[key] for key in keys) for finding in report["findings"]]


@pytest.mark.parametrize(
    ("source", "vendor", "portable"),
    [
        ("model.cuda()", "NVIDIA", ".to(device)"),
        ("f(x).npu(0).float()", "Ascend", ".to(device)"),
        ("x.is_xpu", "Intel", ".device.type"),
        ("torch.cuda.current_stream().synchronize()", "NVIDIA", "accelerator.current_stream"),
        ("torch.cuda.memory.max_memory_allocated()", "NVIDIA", "accelerator.max_memory_allocated"),
        ("import torch as t\nt.mps.empty_cache()", "Apple", "accelerator.empty_cache"),
        ("def f():\n    t.mlu.synchronize()\nimport torch as t", "Cambricon", "accelerator.synchronize"),
        ("import torch\nt = torch\nt.musa.device_count()", "Moore Threads", "accelerator.device_count"),
        ("try:\n    import torch as t\nexcept ImportError:\n    t = None\nt.cuda.init()", "NVIDIA", "device_module"),
        ("getattr(torch, 'cuda').is_available()", "NVIDIA", "accelerator.is_available"),
        ("from torch import backends as b\nb.cudnn.deterministic = True", "NVIDIA", "use_deterministic"),
        ("torch.backends.cudnn.benchmark = True", "NVIDIA", "none in torch"),
        ("torch.version.cuda", "NVIDIA", "current_accelerator"),
        ("torch.version.hip", "AMD", "current_accelerator"),
        ("x.to('cuda')", "NVIDIA", "current_accelerator"),
        ("def f(device='hpu:0'): ...", "Gaudi", "current_accelerator"),
        ("x.to(f'cuda:{rank % 8}')", "NVIDIA", "current_accelerator"),
        ("x.to('xpu:%d' % rank)", "Intel", "current_accelerator"),
        ("x.to('npu:' + str(rank))", "Ascend", "current_accelerator"),
        ("device.type in ('cpu', 'cuda')", "NVIDIA", 'device.type != "cpu"'),
        ("x.type('torch.cuda.FloatTensor')", "NVIDIA", "torch.tensor("),
        ("init_process_group('hccl')", "Ascend", "get_default_backend"),
        ("init_process_group(backend='cpu:gloo,cuda:nccl')", "NVIDIA", "get_default_backend"),
        ("import torch.distributed as d\nd.Backend.XCCL", "Intel", "get_default_backend"),
        ("@torch.cuda.amp.autocast()\ndef f(): ...", "NVIDIA", "torch.autocast(device.type"),
        ("torch.autocast(device_type='cuda')", "NVIDIA", "torch.autocast(device.type"),
        ("torch.amp.GradScaler('cuda')", "NVIDIA", "GradScaler(device.type)"),
        ("from torch.amp import GradScaler as S\nS(enabled=True)", "NVIDIA", "GradScaler(device.type)"),
        ("from torch.profiler import ProfilerActivity as A\n[A.CPU, A.CUDA]", "NVIDIA", "supported_activities"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", "NVIDIA", "set_device_index"),
        ("dict(os.environ, ZE_AFFINITY_MASK='0')", "Intel", "set_device_index"),
        ("os.system(f'A=1 HIP_VISIBLE_DEVICES={n} python train.py')", "AMD", "set_device_index"),
        ("command = f'cd {folder} && CUDA_VISIBLE_DEVICES=0 python train.py'", "NVIDIA", "set_device_index"),
        ("command = 'A=1; export ZE_AFFINITY_MASK=0; python train.py'", "Intel", "set_device_index"),
        ("os.system('srun --export=ALL,HIP_VISIBLE_DEVICES=0 train')", "AMD", "set_device_index"),
        ("map(torch.Tensor.cuda, batch)", "NVIDIA", ".to(device)"),
        ("from torch import nn\nnn.Module.xpu(model)", "Intel", ".to(device)"),
        ("from_pretrained(name, attn_implementation='flash_attention_2')", "NVIDIA", '"sdpa"'),
        ("import torch_npu", "Ascend", "plug-in"),
        ("import habana_frameworks.torch.core as core", "Gaudi", "plug-in"),
        ("import importlib\nimportlib.import_module('intel_extension_for_pytorch')", "Intel", "plug-in"),
        ("print(f'{torch.cuda.memory_allocated()} bytes')", "NVIDIA", "accelerator.memory_allocated"),
    ],
)
def test_each_use_is_one_finding(audit, source, vendor, portable):
    (finding,) = audit(source)["findings"]
    assert finding["vendor"] == vendor
    assert portable in finding["portable"]


@pytest.mark.parametrize(
    "source",
    [
        "from torch import cuda as c\nc.synchronize()",
        "import torch.cuda as c\nc.synchronize()",
        "from torch.cuda.amp import autocast\nwith autocast(): ...",
        "c = torch.cuda\nc.synchronize()",
        "import torch_npu\ntorch_npu.npu.synchronize()",
    ],
)
def test_an_alias_is_found_where_it_is_made_and_where_it_is_used(audit, source):
    assert found(audit(source), "line") == [(1,), (2,)]


@pytest.mark.parametrize(
    "source",
    [
        '"""cuda"""\n# x.cuda()\ndef f():\n    "torch.cuda.synchronize"',
        "raise ValueError('cuda is missing: set CUDA_VISIBLE_DEVICES=0 or use torch.cuda')",
        "print('cuda:', ready); label = f'cuda: {ready}'; name = f'{prefix}cuda'",
        "barracuda = args.cuda; cuda = 1; cuda.real; self.is_cuda = False",
        "from .torch_npu import x\nfrom mine import cuda\ncuda.start(x)",
        "import torch as t\ndef f(t):\n    t.cuda.x",
        "import torch as t\nt = other()\nt.cuda.x",
        "def f():\n    import torch as t\ndef g():\n    t.cuda.x",
        "torch.amp.GradScaler(device.type); torch.amp.GradScaler(device=d); torch.amp.GradScaler(**options)",
        "torch.accelerator.synchronize(); x.to('cpu'); init_process_group('gloo'); torch.autocast(device.type)",
    ],
)
def test_prose_and_portable_code_are_no_findings(audit, source):
    assert audit(source)["findings"] == []


def test_a_finding_points_at_its_use(audit):
    report = audit("é = 'é'; x.to('cuda')\ny = (\n    x.float()\n    .cuda()\n)")
    assert found(report, "cell", "line", "column", "code") == [(None, 1, 15, "'cuda'"), (None, 4, 6, ".cuda()")]


def test_a_mark_covers_its_expression_and_no_more(audit):
    report = audit(
        "x.cuda()  # audit: ok\n"
        "f(\n    'cuda',\n)  # noqa  # audit: ok, measured\n"
        "if x.is_cuda:  # audit: ok\n    x.npu()\n"
        "x.xpu('# audit: ok')\n"
        "if x.is_mps:\n    pass  # audit: ok\n"
    )
    assert report["marked"] == 3
    assert found(report, "line") == [(6,), (7,), (8,)]


def test_notebooks_are_read_around_their_magics(audit_cells):
    report = audit_cells(
        "%matplotlib inline\n!pip install \\\n  it's\nimport torch as t\nnames = !ls\nt.ones?\npip install x",
        "%env CUDA_VISIBLE_DEVICES=0\n%env ZE_AFFINITY_MASK 1\n!HIP_VISIBLE_DEVICES=0 python a.py  # audit: ok",
        "%%time\nif ready:\n    !echo (\n    %timeit -n 3 t.cuda.synchronize()\nrest = (7\n% x.npu())",
        "%%bash\n# CUDA_VISIBLE_DEVICES=1\nexport ROCR_VISIBLE_DEVICES=0\necho x.cuda()",
        "%%html\n<b>cuda</b>",
        "await x.cuda()",
    )
    assert (report["unreadable"], report["marked"]) == ([], 1)
    places = [(3, 1, 6), (3, 2, 6), (4, 4, 18), (4, 6, 5), (5, 3, 8), (7, 1, 9)]
    assert found(report, "cell", "line", "column") == places


def test_a_broken_cell_does_not_hide_the_others(audit_cells, capsys):
    report = audit_cells("def (", "x.cuda()")
    print_audit(report)
    shown = capsys.readouterr().out
    assert "book.ipynb:cell 2: not audited" in shown
    assert "book.ipynb:cell 3:1:3: .cuda()" in shown


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.py", b"def ("),
        ("a.py", b"x = '\xff'"),
        ("a.py", b"x\0"),
        ("a.py", b"x = " + b"1 + " * 5000 + b"1"),
        ("a.ipynb", b"{"),
        ("a.ipynb", b"[]"),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": 1}]}'),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_shown(tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "b.py").write_bytes(b"# coding: latin-1\r\n'\xe9'.cuda()\r\n")
    report = audit_paths([tmp_path])
    assert [entry["file"] for entry in report["unreadable"]] == [str(tmp_path / name)]
    print_audit(report)
    assert "1 finding in 2 files; 1 unreadable." in capsys.readouterr().out


def test_folders_that_are_not_the_projects_own_are_skipped_unless_named(tmp_path):
    for name in (".git/a.py", "env/a.py", "build/a.py", "src/a.py", "src/build/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x.cuda()")
    (tmp_path / "env/pyvenv.cfg").touch()
    assert audit_paths([tmp_path, tmp_path / "src/../src/a.py"])["files"] == 2
    assert audit_paths([tmp_path / ".git", tmp_path / "env", tmp_path / "build"])["files"] == 3


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such"), ("notes.txt", "no Python"), (".", "no Python")])
def test_a_path_without_python_is_refused(tmp_path, name, cause):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(RefusedError, match=cause):
        audit_paths([tmp_path / name])


def test_users_text_stays_text(tmp_path, capsys):
    (tmp_path / "[red]\x1b[2J.py").write_text("x.cuda()")
    print_audit(json.loads(json.dumps(audit_paths([tmp_path]))))
    assert r"[red]\x1b[2J.py:1:3" in capsys.readouterr().out


def test_every_portable_form_exists_in_torch():
    advice = (PACKAGE / "_audit/rules.toml").read_text().partition("[portable]")[2]
    names = set(re.findall(r"torch(?:\.\w+)+", advice))
    assert len(names) > 30
    for name in names:
        resolve_name(name)


@pytest.mark.slow
def test_tunefork_keeps_vendor_code_in_one_place():
    report = audit_paths([PACKAGE])
    files = {Path(finding["file"]) for finding in report["findings"]}
    assert report["unreadable"] == []
    assert files
    assert [file for file in files if not file.is_relative_to(PACKAGE / "_devices")] == []


@pytest.mark.slow
def test_auditing_needs_no_torch():
    code = "import sys, tunefork._commands.audit as a; a.audit(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, __file__], check=True)
