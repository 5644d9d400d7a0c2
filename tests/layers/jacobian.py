import torch

import fastflow as ff


def assert_bijection(layer, u, context=None):
    """Check the inverse, and the first row's logdet against its Jacobian. Return the output."""
    x, logdet = layer(u, context)
    torch.testing.assert_close(layer.inverse(x, context), (u, -logdet), check_dtype=False)
    with ff.use_backend("torch"):
        jacobian = torch.func.jacrev(lambda row: layer(row, context)[0])(u[0])
    expected = jacobian.reshape(u[0].numel(), -1).slogdet().logabsdet
    torch.testing.assert_close(logdet[0], expected)
    return x
