"""These tests check that `confirm --device npu` names every fault in the software before it runs."""

import sys
from types import SimpleNamespace

import pytest
from l2sim_kernels import npu_software

NO_BOARD = "but torch 2.7.1+cpu finds no such device"


@pytest.fixture
def software(monkeypatch, tmp_path):
    """Install stand-ins for all the software that the npu device needs, with no board under them."""
    for program in ("bishengir-compile", "g++"):
        (tmp_path / program).touch(0o755)
    for name in ("CC", "TRITON_INTERPRET", "TRITON_ALL_BLOCKS_PARALLEL", "TRITON_NPU_COMPILER_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PATH", "ASCEND_HOME_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(npu_software, "NEWEST_PYTHON", sys.version_info[:2])
    modules = {
        "torch": SimpleNamespace(__version__="2.7.1+cpu"),
        "torch_npu": SimpleNamespace(__version__="2.7.1.post2", npu=SimpleNamespace(is_available=bool)),
        "triton": SimpleNamespace(__version__="3.2.0"),
        "triton.backends": SimpleNamespace(backends={"ascend": None}),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return modules


def test_complete_software_gets_as_far_as_the_board(software, cli):
    assert NO_BOARD in cli.error("confirm --device npu")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ASCEND_HOME_PATH", "", "ASCEND_HOME_PATH is not set"),
        ("ASCEND_HOME_PATH", "/no/cann", "CANN is not at"),
        ("CC", "no-such-compiler", "CC names no C++ compiler"),
        ("TRITON_ALL_BLOCKS_PARALLEL", "1", "TRITON_ALL_BLOCKS_PARALLEL must be unset"),
        ("TRITON_ALL_BLOCKS_PARALLEL", "0", NO_BOARD),
    ],
)
def test_each_variable_is_checked(software, cli, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    assert cause in cli.error("confirm --device npu")


def test_every_fault_is_named_at_once(software, cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    software["torch"].__version__, software["triton.backends"].backends = "2.14.1+cu130", {"nvidia": None}
    message = cli.error("confirm --device npu")
    for cause in (
        "bishengir-compile",
        "no C++ compiler",
        "no ascend back end",
        "torch<2.14",
        "does not match",
    ):
        assert cause in message


def test_a_python_without_a_wheel_is_named_unless_triton_ascend_is_installed(
    software, cli, monkeypatch, tmp_path
):
    monkeypatch.setattr(npu_software, "NEWEST_PYTHON", (3, 9))
    assert "has no wheel for Python" in cli.error("confirm --device npu")
    (metadata := tmp_path / "site/triton_ascend-3.5.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: triton-ascend\nVersion: 3.5.0\n")
    monkeypatch.syspath_prepend(metadata.parent)
    assert NO_BOARD in cli.error("confirm --device npu")


@pytest.mark.parametrize(
    ("planned", "required", "faults"),
    [
        (["torch", "triton_ascend"], [], 0),
        (["triton", "triton_ascend"], [], 1),
        (["triton", "triton_ascend"], ["numpy==1.26.4", "triton==3.2.0"], 0),
        (["triton", "triton_ascend"], ["triton-viz"], 1),
    ],
)
def test_stock_triton_spoils_an_installation_unless_triton_ascend_requires_it(planned, required, faults):
    assert len(list(npu_software.stock_triton_faults(planned, required))) == faults
