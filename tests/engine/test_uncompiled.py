"""Our own form of `torch.compiler.disable`."""

import torch

from lowbit.engine.uncompiled import uncompiled


def doubled(x):
    return x * (0 if torch.compiler.is_compiling() else 2)


def test_the_compiler_stays_out_of_functions_and_methods_and_all_that_they_call():
    class Owner:
        @uncompiled
        def method(self, x):
            return doubled(x)

    function, owner = uncompiled(doubled), Owner()
    compiled = torch.compile(lambda x: [doubled(x), function(x), owner.method(x)], backend="eager")
    for _ in range(2):
        assert [x.item() for x in compiled(torch.ones(()))] == [0, 2, 2]
    assert torch.compile(owner.method, backend="eager")(torch.ones(())) == 2
