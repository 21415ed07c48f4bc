import pytest
from support.cross import Emulator

from torchrl_ext.fusion.backends.cpp.backend import CppBackend


@pytest.fixture(autouse=True, scope="module")
def _on_arm(request, tmp_path_factory):
    if not (command := request.config.getoption("--arm")):
        yield
        return
    emulator = Emulator(command, tmp_path_factory.mktemp("arm"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CppBackend, "load", lambda _, kernels: emulator.load(kernels))
        patch.setattr(CppBackend, "bind", lambda _, *arguments: emulator.bind(*arguments))
        yield
    emulator.close()
