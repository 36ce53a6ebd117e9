import logging
import os

import pytest
import torch
from superopt._backend import inductor, options


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["SUPEROPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_state(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "superopt")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Tensors are made on it. CPU tensors go to the emulator."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.backends.cudnn.allow_tf32 = False
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def engine(device):
    return "emulator" if device == "cpu" else "cuda"


@pytest.fixture
def compiled(engine):
    """`torch.compile` with nothing left to PyTorch, unless the options say otherwise."""

    def compile(function, dynamic=None, **options):
        options = {"device": engine, "fallback": False, "tune": False} | options
        return torch.compile(function, backend="superopt", fullgraph=True, dynamic=dynamic, options=options)

    return compile


@pytest.fixture
def untimed(monkeypatch):
    """Nothing races, and what is left runs eagerly, which saves Inductor's time. See test_inductor.py."""
    monkeypatch.setattr(options.Options, "races", False)
    monkeypatch.setattr(inductor, "compiled", lambda function, *_: inductor.Compiled(function, lambda _: True))
